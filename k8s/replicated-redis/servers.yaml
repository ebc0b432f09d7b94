apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: redis
  namespace: affix
  labels: {sentinels: "true"}
spec:
  replicas: 3
  template:
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: redis
      containers:
        - name: redis
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          command: [sh, /start/start.sh, server]
          # A primary that is cut off from both the others stops taking writes.
          args: [
            --dir, /data,
            --appendonly, "yes",
            --appendfsync, always,
            --save, "",
            --maxmemory, 768mb,
            --maxmemory-policy, noeviction,
            --replica-announce-ip, $(POD_NAME),
            --min-replicas-to-write, "1",
            --repl-diskless-sync-delay, "0",
          ]
          volumeMounts:
            - {name: start, mountPath: /start}
        - name: sentinel
          image: redis:7.2-alpine
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: affix, key: redis-password}
          command: [sh, /start/start.sh, sentinel]
          args: [--sentinel]
          ports:
            - {name: sentinel, containerPort: 26379}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 128Mi}
          readinessProbe:
            tcpSocket: {port: sentinel}
            periodSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: start, mountPath: /start}
      volumes:
        - {name: start, configMap: {name: redis-start}}
