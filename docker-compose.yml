# docker compose up --scale client=10
# Settings come from the shell: FEDLOOM_ALPHA=0.1 docker compose up. See docs/reference/deployment.md.

x-environment: &environment
  FEDLOOM_IN_COMPOSE: 1 # Messages then name variables, and not flags.
  FEDLOOM_HOST: 0.0.0.0
  FEDLOOM_ADVERTISE: server
  FEDLOOM_INVITE_FILE: /invite/invite
  FEDLOOM_STATE_DIR: /state/fedloom
  FEDLOOM_DATA_DIR: /data
  FEDLOOM_CACHE_DIR: /cache
  HF_HOME: /cache/huggingface
  FEDLOOM_DASHBOARD_HOST: 0.0.0.0
  XDG_STATE_HOME: /state # where clients keep the privacy ledger, which they share
  # Long enough for a finished run to turn healthy and tell the clients that then start.
  FEDLOOM_LINGER: ${FEDLOOM_LINGER:-15}

x-container: &container
  image: fedloom-local
  environment: *environment
  env_file: docker/variables.env # the names of those that pass from the shell
  # The entrypoint changes to the checkout's owner before fedloom starts.
  user: "0"
  # An --out that no volume covers is then an error, instead of results that vanish.
  read_only: true
  tmpfs: /tmp
  init: true

services:
  server:
    <<: *container
    build: .
    pull_policy: build
    command: [fedloom, server]
    ports:
      - 127.0.0.1:${FEDLOOM_DASHBOARD_PORT:-8642}:${FEDLOOM_DASHBOARD_PORT:-8642}
    volumes:
      - .:/work:ro
      - ./runs:/work/runs
      - ${FEDLOOM_DATA_DIR:-data}:/data
      - cache:/cache
      - invite:/invite
      - state:/state
    healthcheck:
      test: [CMD, bash, /src/docker/healthy.sh]
      interval: 2s
      timeout: 20s
      start_period: 2h # the first download

  client:
    <<: *container
    pull_policy: never
    command: [fedloom, client]
    volumes:
      - .:/work:ro
      - ${FEDLOOM_DATA_DIR:-data}:/data:ro
      - cache:/cache
      - invite:/invite:ro
      - ledger:/state
    depends_on:
      server:
        condition: service_healthy
    deploy:
      replicas: ${FEDLOOM_CLIENTS:-10}

volumes:
  data:
  cache:
  invite:
  ledger:
  state:
