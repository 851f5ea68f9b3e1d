#!/bin/sh
# Healthy once the preload has ended. HEALTHCHECK_ENDPOINT is LocalAI's name for the URL.
address=${LLAMAYARD_ADDRESS:-${LOCALAI_ADDRESS:-${ADDRESS:-:8080}}}
certificate=${LLAMAYARD_TLS_CERT:-${LOCALAI_TLS_CERT:-$TLS_CERT}}
# A certificate is for the server's public name, and not for 127.0.0.1.
exec curl ${certificate:+--insecure} --fail --silent --show-error --noproxy '*' --max-time 8 --output /dev/null \
    "${HEALTHCHECK_ENDPOINT:-http${certificate:+s}://127.0.0.1:${address##*:}/readyz}"
