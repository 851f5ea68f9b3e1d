# A Ray head with the gateway, and two nodes that run the workers. See docs/cluster.md.
#   echo "RAY_AUTH_TOKEN=$(openssl rand -hex 32)" >> .env
#   docker compose -f docker-compose.cluster.yml up
name: llamayard-cluster

x-ray-environment: &ray-environment
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it in .env to a long random text}
  RAY_USAGE_STATS_ENABLED: "0"
  # Else Ray runs its actors, and so the workers, at a low priority.
  RAY_worker_niceness: "0"

x-member: &member
  image: llamayard:ray
  # No registry has this image, so a pull by its name could only find a stranger's.
  pull_policy: never
  shm_size: 256m
  # Ray would take a session that it finds here for a running one.
  tmpfs: [/tmp]
  restart: unless-stopped

x-node: &node
  <<: *member
  command: [ray, start, --block, "--address=head:6379", --object-store-memory=134217728]
  environment: *ray-environment
  depends_on:
    head:
      condition: service_healthy
  # The image's check asks for a gateway, and a node has none.
  healthcheck:
    disable: true

services:
  head:
    <<: *member
    # Only the head builds the image, since several builds of one tag race each other.
    pull_policy: build
    build:
      context: .
      args:
        EXTRAS: ray,audio,speech
    # With no CPUs to offer, the head gets no workers.
    command:
      - sh
      - -c
      - >-
        ray start --head --num-cpus=0 --object-store-memory=134217728
        --include-dashboard=false --disable-usage-stats
        && exec llamayard serve
    ports:
      # Only this machine can connect. Set API_KEY in .env before you widen this. Never publish Ray's ports.
      - "127.0.0.1:8080:8080"
    env_file:
      - path: .env
        required: false
    environment:
      <<: *ray-environment
      PRELOAD_MODELS: '${PRELOAD_MODELS:-[{"id": "smollm2"}]}'
      LLAMAYARD_RAY_ADDRESS: auto
      LLAMAYARD_ADDRESS: ":8080"
      LLAMAYARD_MODELS_PATH: /models
      LLAMAYARD_STATE_PATH: /state
    volumes: [models:/models, head-state:/state]
    stop_grace_period: 30s

  # Without the models volume, a node is sent its weights, and keeps them under /state.
  node1:
    <<: *node
    volumes: [models:/models:ro, node1-state:/state]

  node2:
    <<: *node
    volumes: [models:/models:ro, node2-state:/state]

volumes:
  models:
  head-state:
  node1-state:
  node2-state:
