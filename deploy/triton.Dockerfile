# NVIDIA's Triton, with logitree's nodes on its Python's path.
FROM nvcr.io/nvidia/tritonserver:25.12-py3

RUN apt-get update && apt-get install -y --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=target=/source PIP_NO_CACHE_DIR=1 sh /source/deploy/install.sh triton /opt/logitree
RUN useradd --uid 10001 --create-home logitree && install -d -o logitree /models

ENV PATH=$PATH:/opt/logitree/bin \
    PYTHONPATH=/opt/logitree/lib/python3.12/site-packages \
    HF_HOME=/models/hub \
    LOGITREE_CACHE=/models/built
USER 10001
VOLUME /models

HEALTHCHECK --interval=10s --timeout=10s --start-period=30m \
    CMD ["/opt/logitree/bin/python", "-m", "logitree_cli.health", "8000"]
CMD rm -rf /tmp/repository \
    && logitree build "$MODEL" --precision "$PRECISION" $BUILD_ARGS --out /tmp/repository \
    && sed -i "/\"cache_mb\"/s/auto/$CACHE_MB/" /tmp/repository/logits/config.pbtxt \
    && exec tritonserver --model-repository /tmp/repository
