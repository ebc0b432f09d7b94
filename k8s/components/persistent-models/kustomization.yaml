# One download of the model, which all workers share and which outlives them.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claim.yaml
patches:
  - target: {kind: RayService, name: affix}
    patch: |
      - op: test
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/1/name
        value: models
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/1
        value: {name: models, persistentVolumeClaim: {claimName: affix-models}}
