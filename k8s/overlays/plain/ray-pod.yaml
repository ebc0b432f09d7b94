# What the head, the ingresses and the decoders have in common.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
  labels:
    app.kubernetes.io/part-of: ray
spec:
  template:
    spec:
      # Service links would set AFFIX_* variables, which Affix reads as settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: ray
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          env:
            - {name: HEAD, value: affix-head} # kustomization.yaml gives the name.
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: affix, key: ray-token}
            # A call to the head gives up soon while it is away, and one to a dead actor doesn't
            # wait for it to say why.
            - {name: RAY_gcs_server_request_timeout_seconds, value: "5"}
            - {name: RAY_SERVE_KV_TIMEOUT_S, value: "5"}
            - {name: RAY_timeout_ms_task_wait_for_death_info, value: "0"}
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
              value: redis+sentinel://:$(REGISTRY_PASSWORD)@redis-0,redis-1,redis-2/affix?sentinel_password=$(REGISTRY_PASSWORD)
          livenessProbe:
            httpGet: {path: /api/healthz, port: 52365}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 12
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: home, mountPath: /home/affix}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
