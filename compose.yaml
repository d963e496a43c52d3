# Run deploy/make-secrets once, and then `docker compose up --build`. See docs/deploying.md.

x-jobyard: &jobyard
  build: .
  init: true
  restart: unless-stopped
  volumes:
    - ${APP_FOLDER:-./deploy/app}:/app:ro
  depends_on: [postgres, redis, rabbitmq]  # Jobyard itself waits until they answer.

x-urls: &urls
  JOBYARD_STORE_FILE: /run/secrets/${STORE:-postgres}_url
  JOBYARD_BROKER_FILE: /run/secrets/rabbitmq_url

services:
  service:
    <<: *jobyard
    command: [serve, "${APP:-tasks:app}", --host, 0.0.0.0, --port, "8080", --no-worker]
    environment:
      <<: *urls
      JOBYARD_TOKEN_FILE: /run/secrets/token
    secrets: [postgres_url, redis_url, rabbitmq_url, token]
    ports:
      - 127.0.0.1:8080:8080
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8080/readyz')"]
      interval: 10s

  worker:
    <<: *jobyard
    command: [worker, "${APP:-tasks:app}", --grace, "25", --health-port, "9090"]
    environment: *urls
    secrets: [postgres_url, redis_url, rabbitmq_url]
    stop_grace_period: 40s  # The grace, and time to stop the jobs that outlast it.
    deploy:
      replicas: 2
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:9090/readyz')"]
      interval: 10s

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: jobyard
      POSTGRES_PASSWORD_FILE: /run/secrets/postgres_password
    secrets: [postgres_password]
    volumes:
      - postgres:/var/lib/postgresql/data

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, /run/secrets/redis_conf]
    secrets: [redis_conf]
    volumes:
      - redis:/data

  rabbitmq:
    image: rabbitmq:3.13
    restart: unless-stopped
    hostname: rabbitmq  # Its data is filed under this name.
    secrets:
      - source: rabbitmq_conf
        target: /etc/rabbitmq/conf.d/20-jobyard.conf
    volumes:
      - rabbitmq:/var/lib/rabbitmq

volumes:
  postgres:
  redis:
  rabbitmq:

secrets:
  token: {file: ./deploy/secrets/token}
  postgres_password: {file: ./deploy/secrets/postgres_password}
  postgres_url: {file: ./deploy/secrets/postgres_url}
  redis_conf: {file: ./deploy/secrets/redis_conf}
  redis_url: {file: ./deploy/secrets/redis_url}
  rabbitmq_conf: {file: ./deploy/secrets/rabbitmq_conf}
  rabbitmq_url: {file: ./deploy/secrets/rabbitmq_url}
