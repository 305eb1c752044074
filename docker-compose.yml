# Redis and the control plane. The reconciler starts the agents and the runner from deploy/fleet.yaml.
name: fusewright

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  pids_limit: 256
  init: true
  logging: {driver: json-file, options: {max-size: 10m}}

x-control: &control
  <<: *confined
  image: ${COMPOSE_PROJECT_NAME}-agent
  pull_policy: never
  tmpfs: ["/workspace:mode=1777,size=64m"]
  mem_limit: 1g
  restart: unless-stopped

# Docker restarts a container that exits, but never one that is only unhealthy. So the health check ends a service whose
# heartbeat loop has not touched its file for $1 seconds, even if SIGSTOP has frozen it. With $2, that port must answer.
x-watchdog: &watchdog |
  touched=$$(stat -c %Y /workspace/heartbeat 2>/dev/null) || touched=$$(($$(stat -c %Y /workspace) + 90))
  if (($$(date +%s) - touched > $$1)); then
    echo "it was wedged, with no heartbeat for $$1 s, so its health check killed it" >/proc/1/fd/2
    kill -CONT 1
    kill -KILL -1
    exit 1
  fi
  [[ -e /workspace/heartbeat ]] || exit 1
  [[ -z $$2 ]] || { exec 3<>/dev/tcp/127.0.0.1/$$2 && printf 'GET /healthz HTTP/1.0\r\n\r\n' >&3 && read -rt 4 line <&3 && [[ $$line == *" 200 "* ]]; }

services:
  # Makes the passwords and the token on first start, each readable only by the user that needs it.
  secrets:
    <<: *confined
    image: ${COMPOSE_PROJECT_NAME}-agent
    build: {context: ., target: agent}
    pull_policy: build
    command: [python, -m, orchestrator.redis_setup, /secrets]
    user: "0"
    cap_add: [CHOWN, DAC_OVERRIDE]
    environment: [FUSEWRIGHT_TOKEN, FUSEWRIGHT_FSYNC, FUSEWRIGHT_REDIS_MEMORY]
    volumes: ["secrets:/secrets"]
    network_mode: none

  # Only here so that Compose builds the image.
  runner-image:
    <<: *confined
    image: ${COMPOSE_PROJECT_NAME}-runner
    build: {context: ., target: runner}
    pull_policy: build
    command: ["true"]
    network_mode: none

  redis:
    <<: *confined
    image: redis:7
    command: [redis-server, /secrets/redis.conf, --dir, /data]
    user: "999:999"
    mem_limit: ${FUSEWRIGHT_REDIS_MEMORY:-0} # Without one, `maxmemory` is set from the machine's memory.
    volumes: ["secrets:/secrets:ro", "redis:/data"]
    networks: [bus]
    restart: unless-stopped
    healthcheck:
      test: [CMD-SHELL, 'redis-cli --no-auth-warning -u "$$(cat /secrets/client.url)" ping | grep -q PONG']
      interval: 5s
      retries: 60
    depends_on:
      secrets: {condition: service_completed_successfully}

  proxy:
    <<: *control
    command: [python, -m, orchestrator.egress]
    environment:
      FUSEWRIGHT_EGRESS: ${FUSEWRIGHT_EGRESS-api.anthropic.com,api.openai.com}
    networks: [egress, outside]
    depends_on:
      secrets: {condition: service_completed_successfully}

  # Copies files between your folders and a volume that the agents mount, so that no agent has a folder of the host's.
  folders:
    <<: *control
    command: [python, -m, orchestrator.fleet.folders]
    user: "0"
    cap_add: [CHOWN, DAC_OVERRIDE] # To read your files whatever their mode, and to give you the ones that it writes.
    security_opt: [no-new-privileges, label=disable]
    environment: [FUSEWRIGHT_PULSE_FILE=/workspace/heartbeat]
    volumes:
      - folders:/folders
      - ./docker-compose.yml:/host/docker-compose.yml:ro # Its owner is given a folder that Docker had to make.
      - {type: bind, source: "${FUSEWRIGHT_RELAY:-/dev/null}", target: /host/relay, bind: {create_host_path: true}}
      - {type: bind, source: "${FUSEWRIGHT_RECORD:-/dev/null}", target: /host/record, bind: {create_host_path: true}}
      - {type: bind, source: "${FUSEWRIGHT_REPLAY:-/dev/null}", target: /host/replay, read_only: true, bind: {create_host_path: false}}
      - {type: bind, source: "${FUSEWRIGHT_SKILLS:-/dev/null}", target: /host/skills, read_only: true, bind: {create_host_path: false}}
    network_mode: none
    healthcheck:
      test: [CMD, test, -e, /workspace/heartbeat]
      interval: 5s
      retries: 30
    depends_on:
      secrets: {condition: service_completed_successfully}

  reconciler:
    <<: *control
    command: [python, -m, orchestrator.fleet.serve, docker, --fleet, /deploy/fleet.yaml, --agents, /agents]
    user: "0" # The socket's owner.
    cap_add: [DAC_OVERRIDE] # To read your settings and agents whatever their mode. They are mounted read-only.
    security_opt: [no-new-privileges, label=disable]
    environment:
      - FUSEWRIGHT_STACK=${COMPOSE_PROJECT_NAME}
      - FUSEWRIGHT_PULSE_FILE=/workspace/heartbeat
      - FUSEWRIGHT_REDIS_URL_FILE=/secrets/reconciler.url
      - FUSEWRIGHT_AGENT_REDIS_URL_FILE=/secrets/agent.url
      - FUSEWRIGHT_RUNNER_REDIS_URL_FILE=/secrets/runner.url
      - FUSEWRIGHT_BACKUP_REDIS_URL_FILE=/secrets/backup.url
      - ANTHROPIC_API_KEY
      - OPENAI_API_KEY
      - ANTHROPIC_BASE_URL
      - OPENAI_BASE_URL
      - FUSEWRIGHT_LOCAL_URL
      - FUSEWRIGHT_LOCAL_MODEL
      - FUSEWRIGHT_LADDER
      - FUSEWRIGHT_STREAM
      - FUSEWRIGHT_ATTEMPTS
      - FUSEWRIGHT_PARALLEL
      - FUSEWRIGHT_MAX_TOOL_CALLS
      - FUSEWRIGHT_MAX_TOKENS
      - FUSEWRIGHT_MAX_USD
      - FUSEWRIGHT_MAX_SUITE_USD
      - FUSEWRIGHT_MAX_TIME
      - FUSEWRIGHT_RELAY=${FUSEWRIGHT_RELAY:+/folders/relay}
      - FUSEWRIGHT_RECORD=${FUSEWRIGHT_RECORD:+/folders/record}
      - FUSEWRIGHT_REPLAY=${FUSEWRIGHT_REPLAY:+/folders/replay}
      - FUSEWRIGHT_SKILLS=${FUSEWRIGHT_SKILLS:+/folders/skills}
    volumes:
      - secrets:/secrets:ro
      - folders:/folders:ro
      - ${FUSEWRIGHT_DEPLOY:-./deploy}:/deploy:ro
      - ${FUSEWRIGHT_AGENTS:-./agents}:/agents:ro
      - ${FUSEWRIGHT_DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
    networks: [bus]
    stop_grace_period: 2m
    healthcheck:
      test: [CMD, bash, -c, *watchdog, watchdog, "45"]
      interval: 5s
      timeout: 10s
      retries: 30
    depends_on:
      redis: {condition: service_healthy}
      proxy: {condition: service_started}
      folders: {condition: service_healthy}
      runner-image: {condition: service_completed_successfully}

  orchestrator:
    <<: *control
    command: [python, -m, orchestrator.serve, --host, 0.0.0.0, "--published-port=${FUSEWRIGHT_PORT:-8470}"]
    environment:
      FUSEWRIGHT_REDIS_URL_FILE: /secrets/orchestrator.url
      FUSEWRIGHT_TOKEN_FILE: /secrets/token
      FUSEWRIGHT_URL: http://127.0.0.1:8470
      FUSEWRIGHT_HOSTS: ${FUSEWRIGHT_HOSTS-}
      FUSEWRIGHT_PULSE_FILE: /workspace/heartbeat
      FUSEWRIGHT_REDIS_FOLDER: /redis # Only to tell when its disk is full.
      # These are passed on only if they are set. See docs/telemetry.md.
      OTEL_EXPORTER_OTLP_ENDPOINT:
      OTEL_EXPORTER_OTLP_TRACES_ENDPOINT:
      OTEL_EXPORTER_OTLP_HEADERS:
      OTEL_EXPORTER_OTLP_TRACES_HEADERS:
      OTEL_EXPORTER_OTLP_PROTOCOL:
      OTEL_EXPORTER_OTLP_TRACES_PROTOCOL:
      OTEL_EXPORTER_OTLP_COMPRESSION:
      OTEL_EXPORTER_OTLP_INSECURE:
      OTEL_EXPORTER_OTLP_TIMEOUT:
      OTEL_SERVICE_NAME:
      OTEL_RESOURCE_ATTRIBUTES:
      OTEL_SDK_DISABLED:
      OTEL_TRACES_EXPORTER:
      OTEL_TRACES_SAMPLER:
      OTEL_TRACES_SAMPLER_ARG:
      OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT:
    extra_hosts: ["host.docker.internal:host-gateway"] # For a collector on the host.
    volumes: ["secrets:/secrets:ro", "redis:/redis:ro"]
    ports: ["127.0.0.1:${FUSEWRIGHT_PORT:-8470}:8470"]
    networks: [bus, front]
    healthcheck:
      test: [CMD, bash, -c, *watchdog, watchdog, "30", "8470"]
      interval: 5s
      timeout: 10s
      retries: 30
    # So it is stopped first, which tells the reconciler to take the replicas down too.
    depends_on:
      reconciler: {condition: service_started}

  # docker compose run --rm redis-cli subscribe agent.planner.out
  redis-cli:
    <<: *confined
    image: redis:7
    profiles: [tools]
    entrypoint: [sh, -c, 'exec redis-cli --no-auth-warning -u "$$(cat /secrets/client.url)" "$$@"', redis-cli]
    user: "999:999"
    volumes: ["secrets:/secrets:ro"]
    networks: [bus]

networks:
  bus: {internal: true}
  egress: {internal: true}
  outside: {}
  front: {}

volumes:
  secrets: {}
  redis: {}
  folders: {}
