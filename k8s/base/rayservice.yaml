apiVersion: ray.io/v1
kind: RayService
metadata:
  name: affix
  annotations:
    # For new nodes, the image, and downloading and loading a large model. No probe times those.
    ray.io/initializing-timeout: 90m
spec:
  # An upgrade starts a second cluster, moves traffic once it is healthy, and gives the first this
  # long to finish its requests.
  upgradeStrategy:
    type: NewCluster
  rayClusterDeletionDelaySeconds: 300
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]

    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # Keeps decoders off the head.
        object-store-memory: "268435456"
      template:
        metadata:
          labels:
            # No app.kubernetes.io/name: KubeRay's head Service selects its own value of it.
            app.kubernetes.io/component: head
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        spec:
          # Service links would set AFFIX_* variables, which Affix reads as settings.
          enableServiceLinks: false
          terminationGracePeriodSeconds: 60
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            seccompProfile:
              type: RuntimeDefault
          containers:
            - name: ray-head
              image: affix
              securityContext: &container-security
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities:
                  drop: [ALL]
              # On the workers too, since Serve may build the application on any node.
              env: &environment
                - name: AFFIX_API_KEY
                  valueFrom:
                    secretKeyRef: {name: affix, key: api-key}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: affix, key: hub-token, optional: true}
                - name: REGISTRY_PASSWORD
                  valueFrom:
                    secretKeyRef: {name: affix, key: redis-password}
                - name: AFFIX_REDIS_URL
                  value: redis://:$(REGISTRY_PASSWORD)@redis:6379/0
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {memory: 4Gi}
              startupProbe: &ray-starts
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 120
              livenessProbe: &ray-lives
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 10
                timeoutSeconds: 10
                failureThreshold: 12
              # Not Serve's health: KubeRay deploys the application only once the head is ready.
              readinessProbe:
                httpGet: {path: /api/gcs_healthz, port: 8265}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 10
              lifecycle:
                preStop:
                  exec:
                    command: [sleep, "45"] # Out of the Service, with running requests finishing.
              volumeMounts:
                - {name: shared-memory, mountPath: /dev/shm}
                - {name: home, mountPath: /home/affix}
                - {name: tmp, mountPath: /tmp}
                - name: no-cloud
                  mountPath: /home/affix/ray_bootstrap_config.yaml
                  subPath: ray_bootstrap_config.yaml
          volumes:
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 1Gi}
            - {name: home, emptyDir: {}}
            - {name: tmp, emptyDir: {}}
            - {name: no-cloud, configMap: {name: ray-no-cloud}}

    workerGroupSpecs:
      # A pod for each decoder. Serve adds decoders under load, and Ray adds pods for them.
      - groupName: decoders
        replicas: 1
        minReplicas: 1
        maxReplicas: 9 # One more than Serve's most, so that a draining pod can be replaced first.
        rayStartParams:
          object-store-memory: "3221225472" # At least host_cache / 0.7.
        template:
          metadata:
            labels:
              app.kubernetes.io/component: worker
          spec:
            enableServiceLinks: false
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: 150
            securityContext: *pod-security
            containers:
              - name: ray-worker
                image: affix
                securityContext: *container-security
                env: *environment
                ports:
                  - {name: serve, containerPort: 8000}
                resources:
                  requests: {cpu: "4", memory: 10Gi}
                  limits: {cpu: "4", memory: 10Gi}
                startupProbe: *ray-starts
                livenessProbe: *ray-lives
                # Serve's proxy, which runs where a replica does and fails this while draining.
                readinessProbe: &proxy-serves
                  httpGet: {path: /-/healthz, port: serve}
                  periodSeconds: 5
                  timeoutSeconds: 5
                  failureThreshold: 2
                lifecycle: &drain
                  preStop:
                    exec:
                      # Serve then starts a replica elsewhere and lets this one's requests finish.
                      command:
                        - bash
                        - -c
                        - >-
                          touch /tmp/affix-draining;
                          ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION
                          --reason-message "the pod is stopping" --deadline-remaining-seconds 120;
                          sleep 120
                volumeMounts: &mounts
                  - {name: shared-memory, mountPath: /dev/shm}
                  - {name: models, mountPath: /models}
                  - {name: state, mountPath: /state}
                  - {name: home, mountPath: /home/affix}
                  - {name: tmp, mountPath: /tmp}
            volumes:
              - name: shared-memory
                emptyDir: {medium: Memory, sizeLimit: 4Gi}
              # Each pod gets volumes of its own, so any storage class will do.
              - name: models
                ephemeral:
                  volumeClaimTemplate:
                    spec:
                      accessModes: [ReadWriteOnce]
                      resources:
                        requests: {storage: 10Gi}
              - name: state
                ephemeral:
                  volumeClaimTemplate:
                    spec:
                      accessModes: [ReadWriteOnce]
                      resources:
                        requests: {storage: 20Gi}
              - {name: home, emptyDir: {}}
              - {name: tmp, emptyDir: {}}

      # A pod for each ingress.
      - groupName: ingresses
        replicas: 1
        minReplicas: 1
        maxReplicas: 2 # One more, as above.
        rayStartParams:
          num-cpus: "0"
          resources: '"{\"affix-ingress\": 1}"'
          object-store-memory: "268435456"
        template:
          metadata:
            labels:
              app.kubernetes.io/component: ingress
          spec:
            enableServiceLinks: false
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: 150
            securityContext: *pod-security
            containers:
              - name: ray-worker
                image: affix
                securityContext: *container-security
                env: *environment
                ports:
                  - {name: serve, containerPort: 8000}
                resources:
                  requests: {cpu: "2", memory: 4Gi}
                  limits: {memory: 4Gi}
                startupProbe: *ray-starts
                livenessProbe: *ray-lives
                readinessProbe: *proxy-serves
                lifecycle: *drain
                volumeMounts: *mounts
            volumes:
              - name: shared-memory
                emptyDir: {medium: Memory, sizeLimit: 1Gi}
              # An ingress fetches only the model's config and tokenizer.
              - {name: models, emptyDir: {}}
              - {name: state, emptyDir: {}}
              - {name: home, emptyDir: {}}
              - {name: tmp, emptyDir: {}}
