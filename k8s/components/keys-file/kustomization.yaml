# Tenants' keys, from `keys.yaml` in the Secret `affix-keys`. Any node may build the application,
# so each names the file, but only the ingresses read it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayService, name: affix}
    patch: |
      - op: test
        path: /spec/rayClusterConfig/workerGroupSpecs/1/groupName
        value: ingresses
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/volumes/-
        value: {name: keys, secret: {secretName: affix-keys}}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/volumeMounts/-
        value: {name: keys, mountPath: /keys, readOnly: true}
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/-
        value: {name: AFFIX_KEYS_FILE, value: /keys/keys.yaml}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
        value: {name: AFFIX_KEYS_FILE, value: /keys/keys.yaml}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/env/-
        value: {name: AFFIX_KEYS_FILE, value: /keys/keys.yaml}

  # The same for the plain overlay.
  - target: {kind: Deployment, name: affix-ingress}
    patch: |
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: keys, secret: {secretName: affix-keys}}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: keys, mountPath: /keys, readOnly: true}
  - target: {group: apps, name: affix-.*}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: AFFIX_KEYS_FILE, value: /keys/keys.yaml}
