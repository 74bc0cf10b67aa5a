# Build from the project's root: docker build -f deploy/Dockerfile [--build-arg KIND=cpu] .
FROM python:3.12.12-slim-bookworm@sha256:593bd06efe90efa80dc4eee3948be7c0fde4134606dd40d8dd8dbcade98e669c

ARG KIND=gpu
RUN --mount=target=/source PIP_NO_CACHE_DIR=1 sh /source/deploy/install.sh "$KIND" /opt/logitree
RUN useradd --uid 10001 --create-home logitree && install -d -o logitree /models

ENV PATH=/opt/logitree/bin:$PATH \
    HF_HOME=/models/hub \
    LOGITREE_CACHE=/models/built \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
VOLUME /models
EXPOSE 8000 8001

# The first start fetches and builds the model.
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m \
    CMD ["python", "-m", "logitree_cli.health", "8000"]
ENTRYPOINT ["logitree"]
CMD ["serve", "--host", "0.0.0.0"]
