# CPU:   docker build -t affix:cpu .
# CUDA:  docker build -t affix:cuda --build-arg TORCH_BACKEND=cu130 .
# torch's CUDA builds bring their own libraries, so both start from the same small base.
# Any Debian with Python 3.11, its headers and pip will do.
ARG BASE=python:3.11-slim-bookworm
FROM $BASE

# The compiler stays: Affix's CPU kernels and Triton's launchers are built at first use.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# Into the system's Python, because KubeRay starts a login shell, which would reset a venv's PATH.
ENV PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 UV_SYSTEM_PYTHON=1 UV_COMPILE_BYTECODE=1
ARG TORCH_BACKEND=cpu
# For a build behind a proxy or a mirror: torch's wheel, and the certificates to trust.
ARG TORCH=torch
ARG CERTIFICATES=/etc/ssl/certs/ca-certificates.crt
ARG SSL_CERT_FILE=$CERTIFICATES
ARG PIP_CERT=$CERTIFICATES
WORKDIR /src
COPY pyproject.toml constraints.txt ./
# Triton takes 1 GB, and only a GPU uses it.
RUN pip install 'uv>=0.9,<1' \
    && uv pip install --constraints constraints.txt --torch-backend "$TORCH_BACKEND" "$TORCH" \
    && uv pip install --constraints constraints.txt --requirements pyproject.toml \
    && if [ "$TORCH_BACKEND" = cpu ]; then uv pip uninstall triton; fi
COPY . .
RUN uv pip install --no-deps . && rm -rf build ./*.egg-info

RUN useradd --uid 10001 --create-home affix \
    && install --directory --owner affix --group affix /models /state
USER 10001:10001
WORKDIR /home/affix
# Some clusters mount the NVIDIA driver under /usr/local/nvidia, where nothing looks by default.
# With statistics off, Ray would still report that they are.
# At Ray's default niceness, a decoder would yield to every other process.
ENV HOME=/home/affix \
    HF_HOME=/models \
    AFFIX_STATE_DIR=/state \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled: \
    RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=affix.cluster.launch.proxy.middlewares \
    RAY_WARN_BLOCKING_GET_INSIDE_ASYNC=0 \
    RAY_worker_niceness=0 \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

EXPOSE 8000
# This refuses to start without AFFIX_API_KEY. KubeRay replaces it with `ray start`.
CMD ["affix", "serve", "--host", "0.0.0.0"]
