# Stand-ins for the public base images, for a machine that cannot pull them.
ARG DEBIAN

# The context is the site-packages that has nvidia-pytriton.
FROM $DEBIAN AS triton
COPY nvidia_pytriton.libs /opt/tritonserver/libraries
COPY pytriton/tritonserver/bin /opt/tritonserver/bin
COPY pytriton/tritonserver/backends/python pytriton/tritonserver/python_backend_stubs/3.11 \
    /opt/tritonserver/backends/python/
ENV PATH=/opt/tritonserver/bin:$PATH LD_LIBRARY_PATH=/opt/tritonserver/libraries

# The context is .ci.
FROM $DEBIAN AS haproxy
RUN --mount=target=/ci apt-get update -qq && /ci/install-haproxy /usr/local
STOPSIGNAL SIGUSR1
USER nobody
CMD ["haproxy", "-db", "-f", "/usr/local/etc/haproxy/haproxy.cfg"]
