# docker build -t llamayard .
# docker build -t llamayard:cuda --build-arg BUILD_TYPE=cublas .
ARG BUILD_TYPE=cpu

FROM debian:trixie-slim AS cpu-tools
FROM debian:trixie-slim AS cpu-system
FROM nvidia/cuda:12.8.1-devel-ubuntu24.04 AS cublas-tools
FROM nvidia/cuda:12.8.1-runtime-ubuntu24.04 AS cublas-system

FROM ${BUILD_TYPE}-tools AS build
ARG BUILD_TYPE
ARG DEBIAN_FRONTEND=noninteractive
# Machine code for each GPU generation, so that no driver has to compile PTX while a model loads.
# 75, 80 and 90 also get PTX, which later cards can run; ggml makes 120 specific to its own generation.
ARG CUDAARCHS="61-real;70-real;75;80;86-real;89-real;90;100-real;120a-real"
# llama.cpp's Arm kernels need GCC 14.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates g++-14 git make python3-venv
ENV CC=gcc-14 CXX=g++-14 CUDAHOSTCXX=g++-14 PIP_NO_CACHE_DIR=1
WORKDIR /source
# The wheels are those of `make dist`. The native ones come first, so that a change to the Python source
# does not compile them again.
COPY pyproject.toml requirements.lock ./
COPY scripts scripts
ARG CMAKE_ARGS
ARG JOBS
ARG EXTRAS=audio,speech,image
RUN CMAKE_BUILD_PARALLEL_LEVEL=${JOBS:-$(nproc)} \
    python3 -u -m scripts.dist --build-type "$BUILD_TYPE" --native-only $(echo "$EXTRAS" | tr , ' ')
COPY . .
RUN python3 -m scripts.dist --build-type "$BUILD_TYPE" $(echo "$EXTRAS" | tr , ' ') \
    && python3 -m venv /opt/llamayard \
    && /opt/llamayard/bin/pip install --only-binary :all: --find-links dist -c requirements.lock \
        "$(echo dist/llamayard-*.whl)[$EXTRAS]"

FROM ${BUILD_TYPE}-system
ARG DEBIAN_FRONTEND=noninteractive
# LocalAI's health checks call curl. tini reaps the children of a backend that has died.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl python3 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --non-unique --uid 1000 --no-create-home --home-dir /state llamayard \
    && install -d -m 1777 /models /state \
    && chown llamayard /models \
    && ln -s /usr/bin/local-ai /local-ai
COPY --from=build /opt/llamayard /opt/llamayard
COPY docker/entrypoint.py /usr/bin/local-ai
COPY docker/healthcheck.sh /usr/bin/llamayard-healthcheck
# The bare names rank lowest, so any spelling that the operator uses wins over these.
ENV PATH=/opt/llamayard/bin:$PATH HOME=/state ADDRESS=:8080 MODELS_PATH=/models STATE_PATH=/state
USER 1000
EXPOSE 8080
HEALTHCHECK --interval=30s --timeout=10s --start-period=30m CMD ["llamayard-healthcheck"]
ENTRYPOINT ["tini", "--", "/usr/bin/local-ai"]
