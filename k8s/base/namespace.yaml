apiVersion: v1
kind: Namespace
metadata:
  name: affix
  labels:
    pod-security.kubernetes.io/enforce: restricted
