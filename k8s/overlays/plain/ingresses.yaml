# The API.
apiVersion: v1
kind: Service
metadata:
  name: affix-serve-svc
spec:
  selector:
    app.kubernetes.io/component: ingress
  ports:
    - {name: serve, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: affix-ingress
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  progressDeadlineSeconds: 5400
  selector:
    matchLabels:
      app.kubernetes.io/component: ingress
  template:
    metadata:
      labels:
        app.kubernetes.io/component: ingress
    spec:
      terminationGracePeriodSeconds: 150
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/component: ingress
      containers:
        - name: ray
          image: affix
          command: [ray, start, --block, "--address=$(HEAD):6379", --node-ip-address=$(POD_IP)]
          args:
            - --num-cpus=0
            - '--resources={"affix-ingress": 1}'
            - --memory=2147483648
            - --object-store-memory=268435456
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          env:
            # How long it goes on without a head.
            - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "600"}
          ports:
            - {name: serve, containerPort: 8000}
          # In an upgrade, this waits until half of the decoders have come over.
          startupProbe:
            httpGet: {path: /health/startup, port: serve}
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
                    touch /tmp/affix-draining;
                    ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION
                    --reason-message "the pod is stopping" --deadline-remaining-seconds 120;
                    sleep 120
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: state, mountPath: /state}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
        # An ingress fetches only the model's config and tokenizer.
        - {name: models, emptyDir: {}}
        - {name: state, emptyDir: {}}
