# docker compose up                     on the CPU
# docker compose --profile gpu up       on NVIDIA GPUs
x-server: &server
  ports:
    # Only this machine can connect. Set API_KEY in .env before you widen this to "8080:8080".
    - "127.0.0.1:8080:8080"
  env_file:
    - path: .env
      required: false
  environment:
    PRELOAD_MODELS: '${PRELOAD_MODELS:-[{"id": "smollm2"}]}'
    # A .env that was written for the host must not move these.
    LLAMAYARD_ADDRESS: ":8080"
    LLAMAYARD_MODELS_PATH: /models
    LLAMAYARD_STATE_PATH: /state
  volumes:
    - models:/models
    - state:/state
  # Longer than SHUTDOWN_GRACE, so that running requests can end.
  stop_grace_period: 30s
  restart: unless-stopped

services:
  llamayard:
    <<: *server
    # Compose has the empty profile on while no other is chosen, so the two never ask for one port.
    profiles: ["", cpu]
    image: llamayard
    build: .
    # No registry has this image, so a pull by its name could only find a stranger's.
    pull_policy: build

  llamayard-gpu:
    <<: *server
    profiles: [gpu]
    image: llamayard:cuda
    pull_policy: build
    build:
      context: .
      args:
        BUILD_TYPE: cublas
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  models:
  state:
