# Build from the project's root: docker build -f deploy/Dockerfile [--build-arg KIND=cpu] .
# KIND is gpu, cpu or triton. The libraries have a layer of their own, which only their list outdates.
ARG KIND=gpu
ARG PYTHON_IMAGE=python:3.12.12-slim-bookworm@sha256:593bd06efe90efa80dc4eee3948be7c0fde4134606dd40d8dd8dbcade98e669c
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:26.12-py3

FROM $PYTHON_IMAGE AS lists
ARG KIND EXTRAS
RUN --mount=target=/source python3 /source/deploy/lists.py /lists "$KIND" $EXTRAS

# The compiler stays in this stage.
FROM $PYTHON_IMAGE AS wheel
RUN --mount=from=lists,source=/lists/tools,target=/list \
    --mount=type=secret,id=pip_config --mount=type=secret,id=pip_cert sh /list/install.sh
RUN --mount=target=/source /opt/logitree/bin/pip wheel --no-deps --no-build-isolation -w /wheel /source

FROM $PYTHON_IMAGE AS cpu
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m \
    CMD ["python", "-m", "logitree_cli.health", "8000"]
ENTRYPOINT ["logitree"]
CMD ["serve", "--host", "0.0.0.0"]

FROM cpu AS gpu
# GKE mounts the driver there, and tells the loader nothing.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["serve", "--host", "0.0.0.0", "--device", "cuda"]

FROM $TRITON_IMAGE AS triton
RUN python3 -m ensurepip --version \
    || { apt-get update && apt-get install -y --no-install-recommends python3-venv; }
COPY deploy/start-triton.sh /usr/local/bin/
ENV PYTHONPATH=/opt/logitree/site-packages
# Before 26.04, Triton calls itself ready beside a node's dead process.
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m \
    CMD python -m logitree_cli.health 8000 && ! grep -qs '(triton_python_b) Z' /proc/[0-9]*/stat
CMD ["sh", "/usr/local/bin/start-triton.sh"]

FROM $KIND
RUN useradd --uid 10001 --create-home logitree && install -d -o logitree /models
RUN --mount=from=lists,source=/lists/libraries,target=/list \
    --mount=type=secret,id=pip_config --mount=type=secret,id=pip_cert sh /list/install.sh
RUN --mount=from=lists,source=/lists/extras,target=/list \
    --mount=type=secret,id=pip_config --mount=type=secret,id=pip_cert sh /list/install.sh
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    /opt/logitree/bin/pip install --no-cache-dir --no-deps --no-index /wheel/*.whl
ENV PATH=/opt/logitree/bin:$PATH HF_HOME=/models/hub LOGITREE_CACHE=/models/built
# A log shows only whole lines, so each state of a progress bar gets one.
ENV TQDM_POSITION=-1 TQDM_MININTERVAL=5
USER 10001
VOLUME /models
EXPOSE 8000 8001
