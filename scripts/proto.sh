#!/bin/sh
# Generates the Python stubs for proto/ under the folder given (default: the checkout).
set -eu
out=${1:-.}
PATH="$PWD/.venv/bin:$PATH" python -m grpc_tools.protoc -Ibackends/protocol=proto \
    --python_out="$out" --mypy_out=quiet:"$out" proto/*.proto
PATH="$PWD/.venv/bin:$PATH" python -m grpc_tools.protoc -Ibackends/protocol=proto \
    --grpc_python_out="$out" --mypy_grpc_out=quiet:"$out" $(grep -l '^service ' proto/*.proto)
