# The proxy as a sidecar of an API. Needs Kubernetes 1.30 or later, and this secret:
#   kubectl create secret generic shop-onceward \
#     --from-literal=store='postgres://shop:PASSWORD@db/shop' \
#     --from-literal=encryption-keys="k1:$(openssl rand -hex 32)"
#
# Kubernetes starts restartable init containers first, and stops them only after the ordinary containers have
# ended. The API must outlive the proxy's drain, so the API is the init container and the proxy the ordinary one:
#    0 s     the pod leaves its Service, and the proxy goes on serving while that spreads
#    5 s     the proxy gets SIGTERM, and finishes and records its work
#   by 31 s  the proxy has ended, and the API gets SIGTERM
#   60 s     whatever is left is killed
apiVersion: v1
kind: ConfigMap
metadata:
  name: shop-onceward
data:
  onceward.toml: |
    listen = "0.0.0.0:8080"
    admin = "0.0.0.0:9090"
    upstream = "http://127.0.0.1:3000"
    namespace = "shop"
    drain = "25s"
    log_format = "json"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app: shop }
  template:
    metadata:
      labels: { app: shop }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      # The proxy's preStop, its drain, and the API's own shutdown.
      terminationGracePeriodSeconds: 60
      initContainers:
        - name: api
          image: example.com/shop:1.0.0
          restartPolicy: Always
          # The proxy starts once this passes.
          startupProbe:
            tcpSocket: { port: 3000 }
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            tcpSocket: { port: 3000 }
      containers:
        - name: onceward
          # Built from the Dockerfile at the root of this repository.
          image: example.com/onceward:0.1.0
          args: [proxy]
          # As variables, they also serve `kubectl exec deploy/shop -c onceward -- onceward keys list`.
          env:
            - name: ONCEWARD_CONFIG
              value: /etc/onceward/onceward.toml
            - name: ONCEWARD_STORE
              valueFrom:
                secretKeyRef: { name: shop-onceward, key: store }
            - name: ONCEWARD_ENCRYPTION_KEYS
              valueFrom:
                secretKeyRef: { name: shop-onceward, key: encryption-keys }
          ports:
            - { name: http, containerPort: 8080 }
            - { name: admin, containerPort: 9090 }
          # A new pod that can't write to the store halts the rollout.
          startupProbe:
            httpGet: { path: /health, port: admin }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 30
          # Not /health: all pods share the store, so its outage would also stop the requests that need no key.
          readinessProbe:
            httpGet: { path: /live, port: admin }
            timeoutSeconds: 3
          # Never /health: a restart would lose the answers that wait to be recorded.
          livenessProbe:
            httpGet: { path: /live, port: admin }
            timeoutSeconds: 3
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: { seconds: 5 }
          # Room for max_buffered, which is 256 MiB. A proxy that is killed leaves its running keys unknown.
          resources:
            requests: { cpu: 100m, memory: 512Mi }
            limits: { memory: 1Gi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/onceward, readOnly: true }
      volumes:
        - name: config
          configMap: { name: shop-onceward }
---
apiVersion: v1
kind: Service
metadata:
  name: shop
spec:
  selector: { app: shop }
  # Only the proxy's traffic port: neither the API's own nor the admin listener.
  ports:
    - { name: http, port: 80, targetPort: http }
