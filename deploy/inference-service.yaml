# Push the image of deploy/Dockerfile to your own registry, and name it below.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: logitree
  annotations:
    prometheus.io/scrape: "true"  # With an API key, use a scrape job that sends it.
    prometheus.io/port: "8000"
    # For the image's pull and the startup probe's 30 minutes. Knative would give up after 10.
    serving.knative.dev/progress-deadline: 45m
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 1  # Each takes a GPU, and without this there is no limit.
    # Seconds for one call, which is the most that Knative allows by default. It also gives a pod
    # that long to stop.
    timeout: 600
    containers:
      - name: kserve-container
        image: registry.example.com/logitree:gpu
        args: [serve, HuggingFaceTB/SmolLM2-135M-Instruct, --host, 0.0.0.0, --device, cuda]
        env:
          - name: LOGITREE_API_KEY
            valueFrom:
              secretKeyRef: {name: logitree, key: api-key, optional: true}
          - name: HF_TOKEN
            valueFrom:
              secretKeyRef: {name: logitree, key: hf-token, optional: true}
        ports:
          # Knative takes one. For gRPC in its place: port 8001, named h2c, with tcpSocket probes.
          - {containerPort: 8000, protocol: TCP}
        startupProbe:  # The first start fetches and builds the model.
          httpGet: {path: /v2/health/ready, port: 8000}
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 180
        readinessProbe:
          httpGet: {path: /v2/health/ready, port: 8000}
          periodSeconds: 10
          timeoutSeconds: 5
        livenessProbe:
          httpGet: {path: /v2/health/live, port: 8000}
          periodSeconds: 10
          timeoutSeconds: 5
        resources:
          requests: {cpu: "2", memory: 8Gi}
          limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
        securityContext:
          runAsNonRoot: true
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
        volumeMounts:
          - {name: models, mountPath: /models}
    volumes:
      # A claim here keeps the model between pods, if Knative's features allow one, and writes to it.
      - {name: models, emptyDir: {}}
