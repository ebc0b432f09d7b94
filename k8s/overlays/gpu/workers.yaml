# One GPU of 24 GiB or more for each worker. The memory limit includes /dev/shm.
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
    limits: {memory: 48Gi, nvidia.com/gpu: "1"}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/rayStartParams
  value:
    num-cpus: "6"
    object-store-memory: "25769803776" # 24 GiB: at least host_cache / 0.7.
# The volumes: /dev/shm, the model, and the disk tier.
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/0/emptyDir/sizeLimit
  value: 26Gi
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/1/ephemeral/volumeClaimTemplate/spec/resources/requests/storage
  value: 60Gi
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/2/ephemeral/volumeClaimTemplate/spec/resources/requests/storage
  value: 200Gi
