# Prometheus scrapes with `scrape-key` of the Secret `affix-keys`. It needs keys-file too.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - monitor.yaml
