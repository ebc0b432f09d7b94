# A disk tier that outlives the workers. Each locks a folder of its own on the one volume.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claim.yaml
patches:
  - target: {kind: RayService, name: affix}
    patch: |
      - op: test
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/2/name
        value: state
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/2
        value: {name: state, persistentVolumeClaim: {claimName: affix-kv}}
