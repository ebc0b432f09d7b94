# Only the head: every pod behind the API's Service gives the same figures, which sums would repeat.
apiVersion: v1
kind: Service
metadata:
  name: affix-metrics
  namespace: affix
  labels:
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/component: head
  ports:
    - {name: api, port: 8000, targetPort: serve}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: affix
  namespace: affix
spec:
  selector:
    matchLabels:
      app.kubernetes.io/component: metrics
  endpoints:
    - port: api
      path: /metrics
      authorization:
        credentials: {name: affix-keys, key: scrape-key}
