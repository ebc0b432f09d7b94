# Apply an overlay, not this: overlays add the image, the model and the workers' sizes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: affix
resources:
  - namespace.yaml
  - rayservice.yaml
  - no-cloud.yaml
  - redis.yaml
  - disruption-budgets.yaml
  - network-policies.yaml
