#!/usr/bin/env bash
# A shared MLflow server: runs in PostgreSQL, artifacts in S3, and a login for everything.
# Secrets come from the environment alone: PGPASSWORD, AWS_*, MLFLOW_AUTH_ADMIN_PASSWORD and
# MLFLOW_FLASK_SERVER_SECRET_KEY. Clients reach artifacts through the server, and need no S3 keys.
set -euo pipefail

export MLFLOW_DISABLE_TELEMETRY=true MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false MLFLOW_MODEL_CATALOG_URI=
# Without a sandbox, users' Assistant tools would run on the server itself.
export MLFLOW_ENABLE_ASSISTANT_SANDBOX=true
export MLFLOW_AUTH_CONFIG_PATH=$PWD/auth.ini
cat >"$MLFLOW_AUTH_CONFIG_PATH" <<INI
[mlflow]
default_permission = NO_PERMISSIONS
database_uri = ${DATABASE:?give PostgreSQL as postgresql+psycopg2://USER@HOST/NAME}
admin_username = admin
auth_cache_ttl_seconds = 60
INI

exec mlflow server --app-name basic-auth --host "${LISTEN:-127.0.0.1}" --port "${PORT:-5000}" \
    --workers "${WORKERS:-4}" --backend-store-uri "$DATABASE" \
    --artifacts-destination "${ARTIFACTS:?give the bucket as s3://BUCKET}"
