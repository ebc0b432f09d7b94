# Tenants' keys, from `keys.yaml` in the Secret `affix-keys`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayService, name: affix}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes/-
        value: {name: keys, secret: {secretName: affix-keys}}
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/volumeMounts/-
        value: {name: keys, mountPath: /keys, readOnly: true}
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/-
        value: {name: AFFIX_KEYS_FILE, value: /keys/keys.yaml}
      # Any node may build the application, but only the ingress reads the file.
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
        value: {name: AFFIX_KEYS_FILE, value: /keys/keys.yaml}
