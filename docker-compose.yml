# docker compose up                        one server on a GPU
# docker compose --profile cpu up          one server on a CPU
# docker compose --profile triton up       NVIDIA's Triton, behind `logitree gateway`
# docker compose --profile replicas up     a server on each of two GPUs, behind HAProxy
# docs/deployment.md lists the variables.
name: logitree

x-published: &published
  - ${BIND:-127.0.0.1}:${HTTP_PORT:-8000}:8000
  - ${BIND:-127.0.0.1}:${GRPC_PORT:-8001}:8001

x-confined: &confined
  init: true
  restart: unless-stopped
  stop_grace_period: 40s  # The server gives running calls 30.
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  logging: {driver: local}  # It rotates.

x-build: &build
  context: .
  dockerfile: deploy/Dockerfile
  args: [PYTHON_IMAGE]
  secrets: [pip_config, pip_cert]

x-logitree: &logitree
  <<: *confined
  image: logitree:gpu
  build: *build
  pull_policy: build
  environment: &passed-on
    HF_ENDPOINT:
    HF_HUB_OFFLINE:
    HF_TOKEN:
    LOGITREE_API_KEY:
    LOGITREE_ISA:
  volumes: [models:/models]
  command: >-
    serve "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" --host 0.0.0.0 --device cuda
    --precision ${PRECISION:-float32} --allow-host=localhost ${BIND:+--allow-host=*} ${ARGS:-}

x-cpu-image: &cpu-image
  image: logitree:cpu
  build: {<<: *build, args: [PYTHON_IMAGE, KIND=cpu]}

x-first-gpu: &first-gpu
  resources:
    reservations:
      devices: [{driver: nvidia, device_ids: ["${GPU:-0}"], capabilities: [gpu]}]

services:
  logitree:
    <<: *logitree
    profiles: ["", gpu]  # The empty name is on when no other is.
    deploy: *first-gpu
    ports: *published

  cpu:
    <<: [*cpu-image, *logitree]
    profiles: [cpu]
    command: >-
      serve "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" --host 0.0.0.0 --device cpu
      --precision ${PRECISION:-float32} --allow-host=localhost ${BIND:+--allow-host=*} ${ARGS:-}
    ports: *published

  triton:
    <<: *confined
    profiles: [triton]
    image: logitree:triton
    build: {<<: *build, args: [PYTHON_IMAGE, TRITON_IMAGE, KIND=triton]}
    pull_policy: build
    environment:
      <<: *passed-on
      MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      PRECISION: ${PRECISION:-float32}
      BUILD_ARGS: ${BUILD_ARGS:-}
      CACHE_MB: ${CACHE_MB:-auto}
      TRITON_ARGS:
    volumes: [models:/models]
    shm_size: 4gb  # Its Python nodes pass tensors through shared memory.
    deploy: *first-gpu

  gateway:
    <<: [*cpu-image, *logitree]
    profiles: [triton]
    command: >-
      gateway --upstream triton:8001 --host 0.0.0.0
      --allow-host=localhost ${BIND:+--allow-host=*} ${ARGS:-}
    depends_on: {triton: {condition: service_healthy}}
    ports: *published

  replica-1:
    <<: *logitree
    profiles: [haproxy, replicas]
    deploy: *first-gpu

  replica-2:
    <<: *logitree
    profiles: [haproxy, replicas]
    image: logitree:gpu-2  # The same layers. Two builds cannot write one name at once.
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${SECOND_GPU:-1}"], capabilities: [gpu]}]

  proxy:
    <<: *confined
    profiles: [haproxy, replicas]
    image: ${HAPROXY_IMAGE:-haproxy:3.0-alpine}
    sysctls: {net.ipv4.tcp_retries2: 5}  # Gives up on a silent replica in 13 s, not 15 minutes.
    volumes: [./deploy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro]
    depends_on:
      replica-1: {condition: service_healthy}
      replica-2: {condition: service_healthy}
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8000/v2/health/ready"]
    ports: *published

volumes:
  models:

secrets:  # For a mirror of the package index. Only a build's installs see them.
  pip_config: {file: "${PIP_CONFIG_FILE:-/dev/null}"}
  pip_cert: {file: "${PIP_CERT:-/dev/null}"}
