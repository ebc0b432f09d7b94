# Ray takes one address, and asks it which server is the primary.
apiVersion: v1
kind: Service
metadata:
  name: redis-sentinel
  namespace: affix
spec:
  selector:
    app.kubernetes.io/name: redis
  ports:
    - {name: sentinel, port: 26379}
---
# A name for each pod that still resolves while the pod is gone, which Sentinel needs.
apiVersion: v1
kind: Service
metadata:
  name: redis-0
  namespace: affix
spec:
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: redis-0
  ports:
    - {name: redis, port: 6379}
    - {name: sentinel, port: 26379}
---
apiVersion: v1
kind: Service
metadata:
  name: redis-1
  namespace: affix
spec:
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: redis-1
  ports:
    - {name: redis, port: 6379}
    - {name: sentinel, port: 26379}
---
apiVersion: v1
kind: Service
metadata:
  name: redis-2
  namespace: affix
spec:
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: redis-2
  ports:
    - {name: redis, port: 6379}
    - {name: sentinel, port: 26379}
