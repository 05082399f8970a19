# From the checkout's root:
#   docker build -f deploy/Dockerfile -t brainmgf .
#   docker run --gpus all --shm-size 8g -u "$(id -u)" -v "$PWD:/study" brainmgf sweep study.yaml
# PyPI's torch brings CUDA with it, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.14.11-slim-trixie
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV HOME=/tmp USER=brainmgf BRAINMGF_CACHE=/study/.brainmgf-cache
# The image has no C compiler, which Triton needs, so torch must use its precompiled kernels.
ENV TORCH_DISABLE_NATIVE_JIT=1

WORKDIR /src
COPY constraints.txt ./
RUN pip install --no-cache-dir torch -c constraints.txt
COPY pyproject.toml README.md LICENSE ./
COPY platform platform
COPY trainables trainables
COPY search_spaces search_spaces
RUN pip install --no-cache-dir -c constraints.txt ".[cluster]"

USER 1000
WORKDIR /study
ENTRYPOINT ["brainmgf"]
