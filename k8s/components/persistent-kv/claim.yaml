apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: affix-kv
  namespace: affix
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 2Ti}
