# Unless it finds this file, Ray's head asks the clouds' metadata addresses where it is running.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ray-no-cloud
data:
  ray_bootstrap_config.yaml: "{}"
