#!/bin/sh
# Healthy once the preload has ended. HEALTHCHECK_ENDPOINT is LocalAI's name for the URL.
address=${LLAMAYARD_ADDRESS:-${LOCALAI_ADDRESS:-${ADDRESS:-:8080}}}
exec curl --fail --silent --show-error --noproxy '*' --max-time 8 --output /dev/null \
    "${HEALTHCHECK_ENDPOINT:-http://127.0.0.1:${address##*:}/readyz}"
