# The lab's shared MLflow store. Put the variables below in deploy/tracking/.env, then:
#   docker compose -f deploy/tracking/compose.yaml up -d
name: brainmgf-tracking
services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: ["runs:/var/lib/postgresql/data"]
    healthcheck: {test: [CMD, pg_isready, -h, localhost, -U, mlflow], interval: 5s, retries: 20}
  mlflow:
    build: {context: ../.., dockerfile: deploy/tracking/Dockerfile}
    restart: unless-stopped
    depends_on: {postgres: {condition: service_healthy}}
    ports: ["127.0.0.1:5000:5000"] # reach it by SSH tunnel, or put a TLS proxy in front
    environment:
      LISTEN: 0.0.0.0 # inside the container
      DATABASE: postgresql+psycopg2://mlflow@postgres/mlflow
      PGPASSWORD: ${POSTGRES_PASSWORD:?}
      ARTIFACTS: ${ARTIFACTS:?s3://BUCKET}
      AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?}
      AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?}
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_AUTH_ADMIN_PASSWORD:?}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_FLASK_SERVER_SECRET_KEY:?}
      # Optional: another S3 service, and the host name of a proxy in front.
      MLFLOW_S3_ENDPOINT_URL:
      MLFLOW_SERVER_ALLOWED_HOSTS:
volumes:
  runs:
