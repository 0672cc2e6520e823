# Redis, RabbitMQ and a worker for the tasks in examples/demo.py, for development.
# To put the worker on RabbitMQ:  BROKER=amqp://aqworker:aqworker@rabbitmq// docker compose up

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

  worker:
    image: python:3.13-slim
    working_dir: /project/examples
    volumes: [".:/project:ro"]
    command: sh -c "pip install --quiet /project && exec aqworker -A demo run -l info"
    environment:
      AQWORKER_BROKER_URL: ${BROKER:-redis://redis:6379/0}
      AQWORKER_STORE_URL: redis://redis:6379/0
    init: true
    restart: unless-stopped
    stop_grace_period: 1m
    depends_on:
      redis: { condition: service_healthy }
      rabbitmq: { condition: service_healthy }

volumes:
  redis:
  rabbitmq:
