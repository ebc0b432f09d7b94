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
          model: meta-llama/Llama-3.3-70B-Instruct # Gated: the Secret needs a hub-token.
          device: cuda
          tensor_parallel_size: 4
          threads: 4 # For each rank.
          max_model_len: 65536
          max_replicas: 2
          host_cache: 96GiB
          disk_cache: 800GiB
          state_dir: /state
          drain_timeout: 60
          ingress_resource: affix-ingress
