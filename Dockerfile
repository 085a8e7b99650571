FROM python:3.13-slim AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY gateway ./gateway
COPY policies ./policies
RUN python -m venv /opt/gateway && /opt/gateway/bin/pip install -q --no-cache-dir .

FROM python:3.13-slim
COPY --from=build /opt/gateway /opt/gateway
ENV PATH=/opt/gateway/bin:$PATH
RUN install -d -o 10001 -g 10001 /data
USER 10001:10001
# Mount your file at /data/gateway.toml. Quotas are kept beside it, and so on the volume.
WORKDIR /data
RUN gateway init
VOLUME /data
EXPOSE 8080
# A malformed request proves that the loop answers, meets no limit, and needs no admin listener.
HEALTHCHECK --interval=10s --timeout=3s CMD ["python", "-c", "import socket; s = socket.create_connection(('127.0.0.1', 8080), 2); s.send(b'?'); assert s.recv(5) == b'HTTP/'"]
# No shell in between, so SIGTERM and SIGHUP reach the gateway.
ENTRYPOINT ["gateway"]
CMD ["run", "--listen", "0.0.0.0:8080"]
