# The highly available layout with no operator, and so with no autoscaling.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: affix
resources:
  - ../../base
  - head.yaml
  - ingresses.yaml
  - decoders.yaml
components:
  - ../../replicated-redis
images:
  - name: affix
    newName: registry.example.com/affix # Where you pushed the image.
    newTag: 0.1.0-cpu
configMapGenerator:
  - name: affix-serve
    files: [serve.yaml]
patches:
  - path: ray-pod.yaml
    target: {group: apps, name: affix-.*}
  - patch: |
      $patch: delete
      apiVersion: ray.io/v1
      kind: RayService
      metadata: {name: affix, namespace: affix}
  - patch: |
      $patch: delete
      apiVersion: policy/v1
      kind: PodDisruptionBudget
      metadata: {name: affix-head, namespace: affix}
