proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000
  keep_alive_timeout_s: 15 # So that no idle connection outlasts a stopping ingress.
applications:
  - name: affix
    route_prefix: /
    import_path: affix.cluster.application:build
    # Any option of `affix serve`. The key and Redis come from the pods' environment.
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      device: cpu
      threads: 4
      every_node: true # A replica in each decoder's pod, and an ingress in each of theirs.
      ingress_resource: affix-ingress
      device_cache: 2GiB
      host_cache: 2GiB
      disk_cache: 16GiB
      state_dir: /state
      drain_timeout: 60
