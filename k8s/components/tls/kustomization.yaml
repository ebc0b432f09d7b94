# TLS to Redis and on the link to replicas, from the Secret `affix-tls`. List it after
# `highly-available`. Redis goes on checking passwords, and the link checks certificates both ways.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: redis.yaml
    target: {kind: StatefulSet, name: redis}
  - path: sentinel.yaml
    target: {kind: StatefulSet, name: redis, labelSelector: sentinels}
  - path: rayservice.yaml
    target: {kind: RayService, name: affix}
  - target: {kind: RayService, name: affix, labelSelector: sentinels}
    patch: |
      - op: replace
        path: /spec/rayClusterConfig/gcsFaultToleranceOptions/redisAddress
        value: rediss://redis-sentinel:26379

  # The same for the plain overlay.
  - target: {kind: Deployment, name: affix-head.*}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            containers:
              - name: ray
                env: [{name: RAY_REDIS_ADDRESS, value: "rediss://redis-sentinel:26379"}]
  - target: {group: apps, name: affix-.*}
    patch: |
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: tls, secret: {secretName: affix-tls}}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: tls, mountPath: /tls, readOnly: true}
      - op: add
        path: /spec/template/spec/containers/0/envFrom
        value: [{configMapRef: {name: tls-variables}}]
configMapGenerator:
  - name: tls-variables
    namespace: affix
    literals:
      - AFFIX_LINK_TLS=/tls
      - AFFIX_REDIS_CA=/tls/ca.crt
      - RAY_REDIS_CA_CERT=/tls/ca.crt
    options:
      disableNameSuffixHash: true # Kustomize wouldn't find the name in a RayService.
