# Ray's ports run any code that they are sent. Only the API is open to the rest of the cluster.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: affix
spec:
  podSelector:
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [head, worker, ingress]}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {protocol: TCP, port: 8000}
    # Ray and the decoders pick their ports at random.
    - from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [head, worker, ingress]}
    # The operator deploys the application through the dashboard.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: ray-system
          podSelector:
            matchLabels:
              app.kubernetes.io/component: kuberay-operator
      ports:
        - {protocol: TCP, port: 8265}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: redis
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: redis
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [head, worker, ingress]}
      ports:
        - {protocol: TCP, port: 6379}
