# A stand-in: the `cpu` base with the awkward traits of an NGC generation. It is not NGC,
# holds nothing of NVIDIA's, and proves nothing about a GPU.
ARG CPU_BASE
FROM ${CPU_BASE}
RUN apt-get update && apt-get install -y --no-install-recommends python3-yaml \
    && rm -rf /var/lib/apt/lists/* /usr/lib/python3/dist-packages/PyYAML-*/RECORD
RUN --mount=type=bind,source=wheels,target=/dev/wheels \
    find /dev/wheels -name '*.whl' | xargs -r pip install --no-cache-dir --no-index --no-deps
COPY --chmod=755 entrypoint.sh /opt/nvidia/nvidia_entrypoint.sh
COPY imitate.py traits.json /opt/stand-in/
RUN python3 /opt/stand-in/imitate.py
ENV NVIDIA_REQUIRE_CUDA="cuda>=9.0" TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 \
    LD_LIBRARY_PATH=/usr/local/cuda/compat/lib:/usr/local/nvidia/lib:/usr/local/nvidia/lib64
LABEL com.nvidia.cuda.version="9.0" org.opencontainers.image.version="24.04" stand-in="not NGC"
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh"]
