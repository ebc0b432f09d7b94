# Two ingresses, two decoders, three Redis servers, and a head that requests can do without.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
  - ../../replicated-redis
patches:
  - path: rayservice.yaml
    target: {kind: RayService, name: affix}
  - patch: |
      $patch: delete
      apiVersion: policy/v1
      kind: PodDisruptionBudget
      metadata: {name: affix-head, namespace: affix}
