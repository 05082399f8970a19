FROM python:3.14.11-slim-trixie
WORKDIR /srv
COPY constraints.txt deploy/tracking/serve.sh ./
RUN pip install --no-cache-dir -c constraints.txt "mlflow[auth]" boto3 psycopg2-binary
ENV HOME=/tmp USER=mlflow
USER 1000
WORKDIR /tmp
CMD ["bash", "/srv/serve.sh"]
