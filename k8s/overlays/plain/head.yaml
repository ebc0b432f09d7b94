# Each name that kustomization.yaml gives these is a Ray cluster, to which the other pods then move.
# They find a restarted head at the same address.
apiVersion: v1
kind: Service
metadata:
  name: affix-head
spec:
  publishNotReadyAddresses: true
  selector:
    head: affix-head
  ports:
    - {name: gcs-server, port: 6379}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: affix-head
spec:
  replicas: 1
  strategy:
    type: Recreate # Two heads must not share a control store.
  selector:
    matchLabels:
      head: affix-head
  template:
    metadata:
      labels:
        app.kubernetes.io/component: head
        head: affix-head
    spec:
      # Moves off a lost node well within the ten minutes that the other pods wait for it.
      tolerations:
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
      containers:
        - name: ray
          image: affix
          # Deploying the same application again changes nothing.
          command:
            - bash
            - -c
            - |
              (
                until (: < /dev/tcp/127.0.0.1/8265) 2> /dev/null; do sleep 1; done
                until serve deploy /config/serve.yaml; do sleep 5; done
              ) &
              exec ray start --head --block --node-ip-address="$POD_IP" --port=6379 \
                --redis-password="$REGISTRY_PASSWORD" --dashboard-host=127.0.0.1 \
                --num-cpus=0 --memory=2147483648 --object-store-memory=268435456
          env:
            - {name: RAY_REDIS_ADDRESS, value: "redis-sentinel:26379"}
            - name: RAY_external_storage_namespace
              value: $(HEAD)
          ports:
            - {name: gcs-server, containerPort: 6379}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          startupProbe:
            httpGet: {path: /api/healthz, port: 52365}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          volumeMounts:
            - {name: config, mountPath: /config}
            - name: no-cloud
              mountPath: /home/affix/ray_bootstrap_config.yaml
              subPath: ray_bootstrap_config.yaml
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
        - {name: config, configMap: {name: affix-serve}}
        - {name: no-cloud, configMap: {name: ray-no-cloud}}
