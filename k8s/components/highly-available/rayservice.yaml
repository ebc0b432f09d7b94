- {op: add, path: /metadata/labels, value: {sentinels: "true"}}
# Ray's control store goes into Redis, under a name of each cluster's own.
- op: add
  path: /spec/rayClusterConfig/gcsFaultToleranceOptions
  value:
    redisAddress: redis-sentinel:26379
    redisPassword:
      valueFrom:
        secretKeyRef: {name: affix, key: redis-password}
- op: add
  path: /spec/excludeHeadPodFromServeSvc
  value: true
- op: replace
  path: /spec/rayClusterConfig/headGroupSpec/template/metadata/annotations/cluster-autoscaler.kubernetes.io~1safe-to-evict
  value: "true"

- {op: test, path: /spec/rayClusterConfig/workerGroupSpecs/0/groupName, value: decoders}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/replicas, value: 2}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/minReplicas, value: 2}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/topologySpreadConstraints
  value:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector: {matchLabels: {app.kubernetes.io/component: worker}}

- {op: test, path: /spec/rayClusterConfig/workerGroupSpecs/1/groupName, value: ingresses}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/1/replicas, value: 2}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/1/minReplicas, value: 2}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/1/maxReplicas, value: 3}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/topologySpreadConstraints
  value:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector: {matchLabels: {app.kubernetes.io/component: ingress}}

# Any node may build the application, so each has the settings.
- op: test
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/3/name
  value: AFFIX_REDIS_URL
- op: replace
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/3
  value: &sentinels
    name: AFFIX_REDIS_URL
    value: redis+sentinel://:$(REGISTRY_PASSWORD)@redis-0,redis-1,redis-2/affix?sentinel_password=$(REGISTRY_PASSWORD)
- op: add
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/-
  value: &ingresses {name: AFFIX_INGRESSES, value: "2"}
- op: add
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/-
  value: &replicas {name: AFFIX_REPLICAS, value: "2"}
- op: test
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/3/name
  value: AFFIX_REDIS_URL
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/3
  value: *sentinels
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
  value: *ingresses
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
  value: *replicas
- op: test
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/env/3/name
  value: AFFIX_REDIS_URL
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/env/3
  value: *sentinels
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/env/-
  value: *ingresses
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/env/-
  value: *replicas
