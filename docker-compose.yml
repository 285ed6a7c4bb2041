# vramq in Docker Compose. docs/containers.md explains the variables and the limits.
#
#   docker compose --profile gpu up -d --build          on NVIDIA cards
#   docker compose --profile simulated up -d --build    on two simulated cards
name: vramq

x-url: &url
  VRAMQ_URL: redis://:${REDIS_PASSWORD:?set REDIS_PASSWORD in .env}@redis:6379/0

x-role: &role
  build:
    context: .
    args:
      BASE: ${BASE:-python:3.11-slim}
      JOB_USER: ${JOB_USER:-1000:1000}
  restart: unless-stopped
  # Reaps the supervisors that outlive a Celery worker.
  init: true
  depends_on:
    redis:
      condition: service_healthy

x-worker: &worker
  <<: *role
  user: ${JOB_USER:-1000:1000}
  # A worker stops as soon as its jobs have, each within its --grace. This only limits the wait.
  stop_grace_period: 25m
  # NCCL and data loaders need more shared memory than Docker's 64 MiB, and NCCL locks memory.
  shm_size: ${JOB_SHM_SIZE:-8g}
  ulimits:
    memlock: -1
  # Jobs run in the folder that they were submitted from, so it has the same path inside.
  volumes:
    - state:/var/lib/vramq
    - ${JOB_FOLDER:-${PWD}}:${JOB_FOLDER:-${PWD}}

services:
  redis:
    image: redis:8
    restart: unless-stopped
    user: redis
    # The password goes in on stdin, where `ps` does not show it.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<END
        bind $$REDIS_BIND
        port $$REDIS_PORT
        requirepass $$REDISCLI_AUTH
        appendonly yes
        appendfsync always
        maxmemory-policy noeviction
        END
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set REDIS_PASSWORD in .env}
      REDIS_BIND: 0.0.0.0
      REDIS_PORT: "6379"
    healthcheck:
      test: redis-cli -p $$REDIS_PORT ping | grep -q PONG
      interval: 2s
      retries: 30
    ports:
      - 127.0.0.1:6379:6379
    volumes:
      - redis:/data

  scheduler:
    <<: *role
    command: [vramq, scheduler]
    environment: *url

  flower:
    <<: *role
    command: [vramq, flower]
    environment:
      <<: *url
      VRAMQ_FLOWER_ADDRESS: 0.0.0.0
      VRAMQ_FLOWER_PASSWORD: ${FLOWER_PASSWORD:?set FLOWER_PASSWORD in .env}
    ports:
      - 127.0.0.1:5555:5555

  worker:
    <<: *worker
    profiles: [gpu]
    command: [vramq, worker, --name, "${WORKER_NAME:-docker}"]
    environment: *url
    # NVML reports the host's pids. Without this, no VRAM could be traced to a job.
    pid: host
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu, compute, utility]

  simulated-worker:
    <<: *worker
    profiles: [simulated]
    command: [vramq, worker, --name, simulated, --fake-gpus, 2x24G]
    environment: *url

volumes:
  redis:
  state:
