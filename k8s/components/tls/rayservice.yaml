- op: add
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes/-
  value: &volume {name: tls, secret: {secretName: affix-tls}}
- op: add
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/volumeMounts/-
  value: &mount {name: tls, mountPath: /tls, readOnly: true}
- op: add
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/envFrom
  value: &variables [{configMapRef: {name: tls-variables}}]
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/-
  value: *volume
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/volumeMounts/-
  value: *mount
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/envFrom
  value: *variables
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/volumes/-
  value: *volume
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/volumeMounts/-
  value: *mount
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/envFrom
  value: *variables
