# docker compose up --scale client=10
# Settings come from the shell: FEDLOOM_ALPHA=0.1 docker compose up. See docs/deploy.md.

x-environment: &environment
  FEDLOOM_HOST: 0.0.0.0
  FEDLOOM_ADVERTISE: server
  FEDLOOM_INVITE_FILE: /invite/invite
  FEDLOOM_STATE_DIR: /state/fedloom
  FEDLOOM_DATA_DIR: /data
  FEDLOOM_CACHE_DIR: /cache
  FEDLOOM_DASHBOARD_HOST: 0.0.0.0
  XDG_STATE_HOME: /state # where clients keep the privacy ledger, which they share
  # Long enough for a finished run to turn healthy and tell the clients that then start.
  FEDLOOM_LINGER: ${FEDLOOM_LINGER:-15}
  # A variable reaches a container only if it is listed. One that is unset stays unset.
  HF_ENDPOINT:
  FEDLOOM_CONFIG:
  FEDLOOM_DATASET:
  FEDLOOM_CLIENTS:
  FEDLOOM_PARTITION:
  FEDLOOM_ALPHA:
  FEDLOOM_MIN_CLASSES:
  FEDLOOM_MIN_SAMPLES:
  FEDLOOM_SLICES_PER_CLIENT:
  FEDLOOM_NONIID_RATIO:
  FEDLOOM_RECALIBRATION_SAMPLES:
  FEDLOOM_HOLDOUT:
  FEDLOOM_IMAGE_SIZE:
  FEDLOOM_GREY:
  FEDLOOM_INIT:
  FEDLOOM_TEST_DATA:
  FEDLOOM_CLASSES:
  FEDLOOM_LOCAL_DATA:
  FEDLOOM_MODEL:
  FEDLOOM_ACTIVATION:
  FEDLOOM_NORM_LAYER:
  FEDLOOM_LOCAL_EPOCHS:
  FEDLOOM_BATCH_SIZE:
  FEDLOOM_LR:
  FEDLOOM_MOMENTUM:
  FEDLOOM_WEIGHT_DECAY:
  FEDLOOM_GRAD_CLIP:
  FEDLOOM_AUGMENT:
  FEDLOOM_NORMALIZE:
  FEDLOOM_SHUFFLE:
  FEDLOOM_STRATEGY:
  FEDLOOM_MU:
  FEDLOOM_SERVER_LR:
  FEDLOOM_SERVER_MOMENTUM:
  FEDLOOM_SERVER_BETA2:
  FEDLOOM_SERVER_TAU:
  FEDLOOM_DP:
  FEDLOOM_DP_CLIP:
  FEDLOOM_DP_NOISE_MULTIPLIER:
  FEDLOOM_DP_EPSILON:
  FEDLOOM_DP_DELTA:
  FEDLOOM_DP_SEEDED:
  FEDLOOM_SECURE_AGGREGATION:
  FEDLOOM_DP_FLOOR:
  FEDLOOM_DP_BUDGET:
  FEDLOOM_DP_BUDGET_DELTA:
  FEDLOOM_DP_LEDGER:
  FEDLOOM_COMPRESS:
  FEDLOOM_TOPK_RATIO:
  FEDLOOM_AGGREGATOR:
  FEDLOOM_SEED:
  FEDLOOM_ROUNDS:
  FEDLOOM_FRACTION:
  FEDLOOM_FRACTION_AFTER:
  FEDLOOM_CLIENTS_PER_ROUND:
  FEDLOOM_CLIENT_DROPOUT:
  FEDLOOM_MIN_CLIENTS:
  FEDLOOM_LR_DECAY:
  FEDLOOM_LR_DECAY_EVERY:
  FEDLOOM_TARGET_ACCURACY:
  FEDLOOM_EVAL_EVERY:
  FEDLOOM_OUT:
  FEDLOOM_KEEP_EVERY:
  FEDLOOM_REPORT:
  FEDLOOM_TENSORBOARD:
  FEDLOOM_DASHBOARD:
  FEDLOOM_DASHBOARD_PORT:
  FEDLOOM_MAX_WEIGHT:
  FEDLOOM_JOIN_TIMEOUT:
  FEDLOOM_WAIT_FOR_ALL:
  FEDLOOM_STALL_TIMEOUT:
  FEDLOOM_ROUND_TIMEOUT:
  FEDLOOM_WAIT_TIMEOUT:
  FEDLOOM_PORT:
  FEDLOOM_NEW_INVITE:
  FEDLOOM_SHARE_DATA:
  FEDLOOM_INSECURE:
  FEDLOOM_DEVICE:
  FEDLOOM_THREADS:
  FEDLOOM_NAME:
  FEDLOOM_STAY:
  FEDLOOM_RECONNECT_TIMEOUT:

x-container: &container
  image: fedloom-local
  environment: *environment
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
      test: [CMD, python, /src/docker/entrypoint.py, fedloom, status, --health]
      interval: 5s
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
