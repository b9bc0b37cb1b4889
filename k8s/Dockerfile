# Build from the repository's root. docs/deployment.md gives the arguments for each variant.
FROM python:3.11-slim-bookworm

# The CPU kernels and Triton are compiled at start. KubeRay's probes run wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

ARG RAY_VERSION=2.61.0
ARG TORCH_INDEX=https://pypi.org/simple
ARG TORCH_VERSION=2.14.0
RUN pip install --no-cache-dir "torch==${TORCH_VERSION}" --index-url "${TORCH_INDEX}"

ARG EXTRAS=""
COPY . /tmp/outrider
RUN pip install --no-cache-dir "ray[serve]==${RAY_VERSION}" "/tmp/outrider${EXTRAS}" && rm -rf /tmp/outrider

RUN useradd --uid 1000 --create-home outrider
USER 1000
WORKDIR /home/outrider
# With this file, a starting Ray does not ask the clouds' metadata addresses where it is.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1
# Or Serve's proxy repeats whatever X-Request-Id a client sends.
ENV RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=app.http.ids:proxy_middleware
