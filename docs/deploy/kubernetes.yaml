# Needs Kubernetes 1.30 or later, for the preStop hook's `sleep`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gateway
data:
  gateway.toml: |
    [server]
    listen = "0.0.0.0:8080"
    trusted_proxies = ["private"]   # the ingress
    drain_delay = "5s"              # until the pod has left the Service

    [store]
    url = "redis://redis:6379/0"
    file = "/data/gateway.db"       # for what must outlast a restart while Redis is down

    [admin]
    listen = "0.0.0.0:9090"
    token = "${GATEWAY_ADMIN_TOKEN}"

    [upstreams.api]
    url = "http://127.0.0.1:9000"

    [limits.edge]
    per = "ip"
    rate = "1200/min"
    algorithm = "sliding_window"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: api
spec:
  replicas: 3
  selector:
    matchLabels: { app: api }
  template:
    metadata:
      labels: { app: api }
    spec:
      terminationGracePeriodSeconds: 40
      containers:
        - name: api
          image: your-api # listening on 127.0.0.1:9000, so that nothing goes around the gateway
          lifecycle:
            preStop:
              sleep: { seconds: 30 } # outlive the gateway's drain
        - name: gateway
          image: your-gateway # built from the Dockerfile
          args: [run, --config, /etc/gateway/gateway.toml, --watch]
          env: # after a secret changes, restart the pods: a reload keeps the old value
            - name: GATEWAY_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: { name: gateway, key: admin-token }
          ports:
            - { name: http, containerPort: 8080 }
            - { name: admin, containerPort: 9090 }
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
            timeoutSeconds: 3
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
          volumeMounts:
            - { name: config, mountPath: /etc/gateway } # a subPath would never be updated
            - { name: data, mountPath: /data }
      volumes:
        - name: config
          configMap: { name: gateway }
        # This outlasts a restart of the container, and goes with the pod. To replace pods while
        # Redis is down and lose no quota usage, use a StatefulSet with a volume claim.
        - name: data
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: api
spec:
  selector: { app: api }
  ports:
    - { port: 80, targetPort: http }
