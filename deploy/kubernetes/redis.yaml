apiVersion: v1
kind: Service
metadata:
  name: farm-redis
spec:
  # For submitters outside the cluster, add `type: LoadBalancer`, and give setup.sh a DNS name for it.
  selector: {app: farm-redis}
  ports:
    - {name: redis, port: 6380}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: farm-redis
spec:
  serviceName: farm-redis
  replicas: 1
  selector:
    matchLabels: {app: farm-redis}
  template:
    metadata:
      labels: {app: farm-redis}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7
          # The address that others use is not the pod's own.
          command: [sh, /etc/farm/start-redis, redis-server, /etc/farm/redis.conf, --bind, 0.0.0.0]
          workingDir: /data
          ports:
            - {name: redis, containerPort: 6380}
          readinessProbe:
            tcpSocket: {port: redis}
          resources:
            # Twice the --memory of setup.sh, since Redis forks to rewrite its file.
            requests: {cpu: "1", memory: 8Gi}
            limits: {memory: 8Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/farm, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - name: settings
          secret: {secretName: farm-redis, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
