apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: affix-models
  namespace: affix
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
