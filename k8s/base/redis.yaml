# The registry: schemas and declared spans. It is the only state that must last.
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: redis
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: redis
spec:
  serviceName: redis
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: redis
  template:
    metadata:
      labels:
        app.kubernetes.io/name: redis
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: redis
          image: redis:7.2-alpine
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          env:
            # redis-cli reads this name too.
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: affix, key: redis-password}
          # Every write is on disk before it is acknowledged, and none is ever evicted.
          command: [redis-server]
          args: [
            --dir, /data,
            --port, "6379",
            --requirepass, $(REDISCLI_AUTH),
            --appendonly, "yes",
            --appendfsync, always,
            --save, "",
            --maxmemory, 768mb,
            --maxmemory-policy, noeviction,
          ]
          ports:
            - {name: redis, containerPort: 6379}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 1536Mi}
          readinessProbe:
            exec:
              command: [sh, -c, redis-cli $CLI_OPTIONS ping | grep -q PONG]
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes: [] # For components to add to.
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 5Gi}
