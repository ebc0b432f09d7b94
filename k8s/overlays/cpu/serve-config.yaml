apiVersion: ray.io/v1
kind: RayService
metadata:
  name: affix
  namespace: affix
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: affix
        route_prefix: /
        import_path: affix.cluster.application:build
        # Any option of `affix serve`. The key and Redis come from the pods' environment.
        args:
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          device: cpu
          threads: 4
          max_replicas: 8
          device_cache: 2GiB
          host_cache: 2GiB
          disk_cache: 16GiB
          state_dir: /state
          drain_timeout: 60
          ingress_resource: affix-ingress
