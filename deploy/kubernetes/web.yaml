apiVersion: v1
kind: Service
metadata:
  name: farm-web
spec:
  selector: {app: farm-web}
  ports:
    - {name: http, port: 8780}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: farm-web
spec:
  replicas: 1
  selector:
    matchLabels: {app: farm-web}
  template:
    metadata:
      labels: {app: farm-web}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8780"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: web
          image: cann-farm
          args: [web, --host, 0.0.0.0]
          envFrom:
            - secretRef: {name: farm-join}
          ports:
            - {name: http, containerPort: 8780}
          readinessProbe:
            httpGet: {path: /help, port: http}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /var/lib/farm}
      volumes:
        - name: home
          emptyDir: {}
---
# The pages have no login, and show every log. `kubectl port-forward` is not affected.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: farm-web
spec:
  podSelector:
    matchLabels: {app: farm-web}
  ingress:
    - from:
        # The namespace of your Prometheus.
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
