# Workers for the photo service. They need the image of the Dockerfile, a secret named photos with
# AQWORKER_BROKER_URL and PHOTOS_WEBHOOK, and a ReadWriteMany claim named photos.

apiVersion: apps/v1
kind: Deployment
metadata:
  name: photos-worker
spec:
  replicas: 2
  selector:
    matchLabels: { app: photos-worker }
  template:
    metadata:
      labels: { app: photos-worker }
    spec:
      terminationGracePeriodSeconds: 100
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, fsGroup: 10001 }
      containers:
        - name: worker
          image: photos:1
          # Every replica may send the schedules. Each tick still goes once.
          command: [aqworker, -A, photos.tasks, run, --beat, --concurrency, "2", --coroutines, "100"]
          args: [--http-port, "9100", --http-host, 0.0.0.0, --log-format, json]
          envFrom:
            - secretRef: { name: photos }
          env:
            - { name: AQWORKER_BROKER_CONNECTION_RETRY_ON_STARTUP, value: "true" }
            - { name: AQWORKER_WORKER_SHUTDOWN_TIMEOUT, value: 60s }
          ports:
            - { name: http, containerPort: 9100 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: { cpu: "2", memory: 512Mi }
            limits: { memory: 1Gi }
          volumeMounts:
            - { name: photos, mountPath: /data }
      volumes:
        - name: photos
          persistentVolumeClaim: { claimName: photos }
