#!/bin/sh
# Compiles and installs one native package for the image, at the version that pyproject.toml pins.
set -eu
package=$1
requirement=$(grep -o "$package==[0-9][0-9a-z.]*" pyproject.toml)
flags="-DGGML_NATIVE=OFF"

case "$package" in
llama-cpp-python)
    # One set of kernels for each CPU generation; llama.cpp picks the best from this folder at run time.
    kernels=$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/llama_cpp/lib
    flags="$flags -DGGML_BACKEND_DL=ON -DGGML_CPU_ALL_VARIANTS=ON -DGGML_BACKEND_DIR=$kernels"
    flags="$flags -DCMAKE_PROJECT_llama.cpp_INCLUDE=$PWD/scripts/lean.cmake"
    cuda="-DGGML_CUDA=ON"
    ;;
*)
    flags="$flags -DCMAKE_PROJECT_INCLUDE=$PWD/scripts/lean-diffusion.cmake"
    cuda="-DSD_CUDA=ON"
    ;;
esac
if [ "${BUILD_TYPE:-cpu}" = cublas ]; then
    flags="$flags $cuda"
fi

CMAKE_ARGS="$flags ${CMAKE_ARGS:-}" CMAKE_BUILD_PARALLEL_LEVEL=${JOBS:-$(nproc)} \
    pip install --verbose --no-deps --no-binary "$package" "$requirement"
