apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
images:
  - name: affix
    newName: registry.example.com/affix # Where you pushed the image.
    newTag: 0.1.0-cuda
patches:
  - path: serve-config.yaml
  - path: workers.yaml
    target:
      kind: RayService
      name: affix
