# The full image has a C compiler, so the request path is compiled.
FROM python:3.13 AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY scripts ./scripts
COPY gateway ./gateway
COPY policies ./policies
RUN python -m venv /opt/gateway && /opt/gateway/bin/pip install -q --no-cache-dir .

FROM python:3.13-slim
COPY --from=build /opt/gateway /opt/gateway
ENV PATH=/opt/gateway/bin:$PATH
RUN install -d -o 10001 -g 10001 /data
USER 10001:10001
# Mount the folder of your gateway.toml here. Quotas are kept beside the file.
WORKDIR /data
RUN gateway init
VOLUME /data
# Where to listen when neither the arguments nor the file say, and where the health check looks.
ENV GATEWAY_LISTEN=0.0.0.0:8080
EXPOSE 8080
# It sends nothing and waits to be closed, which only a running event loop does. So it is the same
# with TLS and proxy_protocol, and no metric counts it. At 127.0.0.2, a gateway that listens only on
# 127.0.0.1, where nobody can reach it, is not found.
HEALTHCHECK --interval=10s --timeout=3s CMD ["python", "-c", "import os, socket; host, _, port = os.environ['GATEWAY_LISTEN'].rpartition(':'); s = socket.create_connection(('127.0.0.2' if host in ('', '0.0.0.0') else host.strip('[]'), port), 2); s.shutdown(socket.SHUT_WR); s.recv(1)"]
# No shell in between, so SIGTERM and SIGHUP reach the gateway.
ENTRYPOINT ["gateway"]
CMD ["run", "--listen", "0.0.0.0:8080"]
