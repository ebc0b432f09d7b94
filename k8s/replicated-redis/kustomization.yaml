# Three Redis servers, each with a Sentinel. Both highly available layouts include this.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - services.yaml
  - disruption-budget.yaml
configMapGenerator:
  - name: redis-start
    namespace: affix
    files: [start.sh]
patches:
  - path: servers.yaml
  - target: {kind: NetworkPolicy, name: redis}
    patch: |
      - op: add
        path: /spec/ingress/0/ports/-
        value: {protocol: TCP, port: 26379}
      - op: add
        path: /spec/ingress/0/from/-
        value: {podSelector: {matchLabels: {app.kubernetes.io/name: redis}}}
