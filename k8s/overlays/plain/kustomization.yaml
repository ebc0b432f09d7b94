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
  - name: ray-cluster
    literals: [head=affix-head-1] # Count this up whenever you change the image or serve.yaml.
    options:
      annotations: {config.kubernetes.io/local-config: "true"}
replacements:
  - source: {kind: ConfigMap, name: ray-cluster, fieldPath: data.head}
    targets:
      - select: {group: apps, labelSelector: app.kubernetes.io/part-of=ray}
        fieldPaths: ["spec.template.spec.containers.0.env.[name=HEAD].value"]
      - select: {kind: Service, name: affix-head}
        fieldPaths: [metadata.name, spec.selector.head]
      - select: {kind: Deployment, name: affix-head}
        fieldPaths:
          - metadata.name
          - spec.selector.matchLabels.head
          - spec.template.metadata.labels.head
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
