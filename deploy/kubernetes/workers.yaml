# Each worker is a job that ends when it is idle. A Deployment that shrinks would stop busy workers too.
# For a further SOC, toolkit or architecture, copy this file and change the lines that are marked with (*).
apiVersion: keda.sh/v1alpha1
kind: ScaledJob
metadata:
  name: farm-worker-910b # (*)
spec:
  pollingInterval: 15
  maxReplicaCount: 20
  successfulJobsHistoryLimit: 2
  failedJobsHistoryLimit: 5
  rollout: {strategy: gradual}
  # The gauge leaves out running work. So only the workers that are not ready yet count against it.
  scalingStrategy:
    strategy: accurate
    pendingPodConditions: [Ready]
  triggers:
    - type: prometheus
      metadata:
        # The address of your Prometheus.
        serverAddress: http://prometheus-server.monitoring.svc
        # (*) An empty label means that any worker will do, as for a job. With several toolkits, write the
        # version of the image's, as in toolkit=~"9.0.1.*|". `max` counts it once if two web pods run.
        query: >-
          sum(max by (soc, toolkit, arch) (
          farm_waiting_work{soc=~"ascend910b|", toolkit=~".*", arch=~"aarch64|"}
          )) or vector(0)
        # The slots of one worker, which has one for each core of its limit.
        threshold: "8"
  jobTargetRef:
    backoffLimit: 0
    template:
      metadata:
        labels: {app: farm-worker}
      spec:
        restartPolicy: Never
        nodeSelector: {kubernetes.io/arch: arm64} # (*)
        # No longer than the notice that your spot hosts give, and a little above --stop-within.
        terminationGracePeriodSeconds: 30
        automountServiceAccountToken: false
        enableServiceLinks: false
        securityContext:
          runAsNonRoot: true
          runAsUser: 10001
          runAsGroup: 10001
          fsGroup: 10001
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: worker
            image: cann-farm # (*)
            args:
              - worker
              - --soc=ascend910b # (*)
              - --stop-within=25
              - --exit-when-idle=120
              - --health-port=8781
            envFrom:
              - secretRef: {name: farm-join}
            ports:
              - {name: health, containerPort: 8781}
            startupProbe:
              httpGet: {path: /live, port: health}
              periodSeconds: 2
              failureThreshold: 60
            livenessProbe:
              httpGet: {path: /live, port: health}
              timeoutSeconds: 5
              periodSeconds: 20
            readinessProbe:
              httpGet: {path: /ready, port: health}
              timeoutSeconds: 5
              periodSeconds: 5
            resources:
              limits: {cpu: "8", memory: 16Gi}
            securityContext:
              readOnlyRootFilesystem: true
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: home, mountPath: /var/lib/farm}
              - {name: tmp, mountPath: /tmp}
        volumes:
          - name: home
            emptyDir: {}
          - name: tmp
            emptyDir: {}
