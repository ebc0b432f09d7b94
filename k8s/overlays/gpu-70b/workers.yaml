# Four GPUs of 80 GiB for each worker: a replica's ranks share a pod.
# The memory limit includes /dev/shm.
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "18", memory: 256Gi, nvidia.com/gpu: "4"}
    limits: {memory: 256Gi, nvidia.com/gpu: "4"}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/rayStartParams
  value:
    num-cpus: "18"
    object-store-memory: "150323855360" # 140 GiB: at least host_cache / 0.7.
# The volumes: /dev/shm, the model, and the disk tier.
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/0/emptyDir/sizeLimit
  value: 148Gi # NCCL uses some too.
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/1/ephemeral/volumeClaimTemplate/spec/resources/requests/storage
  value: 200Gi
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/2/ephemeral/volumeClaimTemplate/spec/resources/requests/storage
  value: 1000Gi
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas
  value: 3
