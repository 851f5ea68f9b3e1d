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
ARG CUDAARCHS="61-real;70-real;75-real;80-real;86-real;89-real;90-real;100-real;120"
# llama.cpp's Arm kernels need GCC 14.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates g++-14 git make python3-venv \
    && python3 -m venv /opt/llamayard
ENV PATH=/opt/llamayard/bin:$PATH CC=gcc-14 CXX=g++-14 CUDAHOSTCXX=g++-14 PIP_NO_CACHE_DIR=1
WORKDIR /source
# The slow steps come first, so that a change to the Python source repeats neither.
COPY pyproject.toml ./
COPY scripts/*.cmake scripts/
COPY docker/compile.sh docker/
ARG CMAKE_ARGS
ARG JOBS
RUN docker/compile.sh llama-cpp-python
ARG EXTRAS=audio,speech,image
RUN case ",$EXTRAS," in *,image,*) docker/compile.sh stable-diffusion-cpp-python ;; esac
COPY . .
RUN pip install ".[$EXTRAS]"

FROM ${BUILD_TYPE}-system
ARG DEBIAN_FRONTEND=noninteractive
# LocalAI's health checks call curl. tini reaps the children of a backend that has died.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl libgomp1 python3 tini \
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
