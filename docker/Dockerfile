# From the repository's root:  docker build -f docker/Dockerfile .
# docs/containers.md describes the build arguments.
ARG BASE_IMAGE=docker.io/library/python:3.13.7-slim-trixie

FROM ${BASE_IMAGE} AS system
COPY docker/install.sh /opt/envkit/installer/docker/
RUN sh /opt/envkit/installer/docker/install.sh system

# Cheap, and run again after any change. Later stages depend only on what it picks out.
FROM system AS selection
ARG STACK
COPY . /context
RUN cd /context && sh docker/select-lock.sh "$STACK" /selected

# The build host's mirrors and certificates are known to this stage alone.
FROM system AS stack
ARG CONDA_CHANNEL_ALIAS
ARG PIP_INDEX_URL
ARG PIP_CERT
COPY docker/requirements.txt docker/*.py /opt/envkit/installer/docker/
COPY envkit /opt/envkit/installer/envkit
COPY --from=selection /selected/lock /opt/envkit/lock
RUN sh /opt/envkit/installer/docker/install.sh stack

FROM system
COPY --from=stack /opt/envkit/tool /opt/envkit/tool
COPY --from=stack /opt/envkit/stack /opt/envkit/stack
COPY docker/lock-hash.sh docker/entrypoint.sh /opt/envkit/installer/docker/
COPY --from=selection /selected/project /opt/envkit/project

# A label cannot be computed. The default is the default stack's hash, which the build checks.
ARG STACK
ARG HASH_OF_OTHER_STACK=${STACK:+not-given}
ARG LOCK_SHA256=${HASH_OF_OTHER_STACK:-6f8432fc6e4aa515faf99d626c8baa2400a1e59e3a78c3adb6f5f06122a0a53c}
RUN sh /opt/envkit/installer/docker/install.sh project "$LOCK_SHA256"

LABEL org.opencontainers.image.title="envkit" \
      org.opencontainers.image.description="A locked CUDA/NCCL/DeepSpeed/MPI stack, and its verifier" \
      org.opencontainers.image.version="${STACK:-cuda12}" \
      envkit.lock.sha256="${LOCK_SHA256}"
# Variables, because docker exec and pyxis run no entry point. enroot brings in the driver only if the image has
# NVIDIA_VISIBLE_DEVICES.
ENV PATH=/opt/envkit/stack/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    CONDA_PREFIX=/opt/envkit/stack \
    CUDA_INC_PATH=/opt/envkit/stack/targets/x86_64-linux/include \
    ENVKIT_LOCK=/opt/envkit/project \
    PYTHONNOUSERSITE=1 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Somewhere to write, and to load compiled ops from, under --read-only.
VOLUME /tmp
ENTRYPOINT ["/bin/bash", "/opt/envkit/installer/docker/entrypoint.sh"]
CMD ["bash"]
