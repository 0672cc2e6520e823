# The photo service of examples/photos, with Redis, RabbitMQ and PostgreSQL, for development.
# To put it on RabbitMQ:  BROKER=amqp://aqworker:aqworker@rabbitmq// docker compose up
# To put it on PostgreSQL, name that as the store too:
#   export BROKER=postgresql://aqworker:aqworker@postgres/aqworker; STORE=$BROKER docker compose up

x-photos: &photos
  build: .
  environment:
    AQWORKER_BROKER_URL: ${BROKER:-redis://redis:6379/0}
    AQWORKER_STORE_URL: ${STORE:-redis://redis:6379/0}
    AQWORKER_WORKER_SHUTDOWN_TIMEOUT: 60s
    PHOTOS_WEBHOOK: http://web:8000/webhook
    PHOTOS_DASHBOARD_TOKEN: ${PHOTOS_DASHBOARD_TOKEN:-}
  volumes: ["photos:/data"]
  init: true
  restart: unless-stopped
  depends_on:
    redis: { condition: service_healthy }
    rabbitmq: { condition: service_healthy }
    postgres: { condition: service_healthy }

services:
  redis:
    image: redis:7
    command: redis-server --appendonly yes --maxmemory-policy noeviction
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      test: ["CMD", "redis-cli", "ping"]
      interval: 2s
      retries: 30

  rabbitmq:
    image: rabbitmq:4
    hostname: rabbitmq # its data directory is named after the host
    environment:
      RABBITMQ_DEFAULT_USER: aqworker
      RABBITMQ_DEFAULT_PASS: aqworker
    ports: ["127.0.0.1:5672:5672"]
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    healthcheck:
      test: ["CMD", "bash", "-c", "</dev/tcp/127.0.0.1/5672"]
      interval: 2s
      retries: 60

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: aqworker # which names the database too
      POSTGRES_PASSWORD: aqworker
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP: while the image sets the database up, a temporary server answers on the socket.
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "aqworker"]
      interval: 2s
      retries: 30

  web:
    <<: *photos
    command: ["uvicorn", "photos.web:api", "--host", "0.0.0.0", "--timeout-graceful-shutdown", "5"]
    ports: ["127.0.0.1:8000:8000"]

  worker:
    <<: *photos
    stop_grace_period: 100s
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:9100/healthz")
      interval: 10s

volumes:
  photos:
  redis:
  rabbitmq:
  postgres:
