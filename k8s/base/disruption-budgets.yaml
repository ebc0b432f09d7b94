# Ray's pods have no controller that Kubernetes can scale, so only a whole minAvailable works.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: affix-workers
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/component: worker
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: affix-head
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/component: head
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: affix-ingresses
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/component: ingress
