apiVersion: v1
kind: Service
metadata:
  name: affix-decoder
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/component: worker
---
# Each pod keeps its model and its disk tier from one life to the next.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: affix-decoder
spec:
  serviceName: affix-decoder
  replicas: 2
  podManagementPolicy: Parallel
  # For the model to load, which no probe waits for, and for an upgrade's old ingresses to finish.
  minReadySeconds: 120
  selector:
    matchLabels:
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/component: worker
    spec:
      terminationGracePeriodSeconds: 150
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/component: worker
      containers:
        - name: ray
          image: affix
          command: [ray, start, --block, "--address=$(HEAD):6379", --node-ip-address=$(POD_IP)]
          args:
            - --num-cpus=4
            - --memory=6442450944
            - --object-store-memory=3221225472 # At least host_cache / 0.7.
          resources:
            requests: {cpu: "4", memory: 10Gi}
            limits: {cpu: "4", memory: 10Gi}
          env:
            # How long it goes on without a head.
            - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "600"}
          ports:
            - {name: serve, containerPort: 8000}
          # An upgrade goes no further unless the new cluster answers.
          startupProbe:
            httpGet: {path: /health, port: serve}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 1080
          # Serve's proxy, which runs where a replica does and fails this while draining.
          readinessProbe:
            httpGet: {path: /-/healthz, port: serve}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          lifecycle:
            preStop:
              exec:
                command:
                  - bash
                  - -c
                  - >-
                    ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION
                    --reason-message "the pod is stopping" --deadline-remaining-seconds 120;
                    sleep 120
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: state, mountPath: /state}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
  volumeClaimTemplates:
    - metadata:
        name: models
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
