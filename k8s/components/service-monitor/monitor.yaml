apiVersion: v1
kind: Service
metadata:
  name: affix-metrics
  namespace: affix
  labels:
    app.kubernetes.io/component: metrics
spec:
  selector:
    app.kubernetes.io/component: ingress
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
      # Each ingress gives the whole cluster's figures, which sums would repeat. With the same
      # address and labels, Prometheus takes them all for one target.
      relabelings:
        - {action: replace, targetLabel: __address__, replacement: "affix-metrics.affix.svc:8000"}
        - {action: labeldrop, regex: pod|container|node}
