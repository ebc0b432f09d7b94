apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: redis
  namespace: affix
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: redis
