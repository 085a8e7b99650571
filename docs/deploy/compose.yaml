services:
  gateway:
    build: ../..
    ports: ["8080:8080"]
    environment:
      GATEWAY_CONFIG: /etc/gateway/gateway.toml
    volumes:
      - .:/etc/gateway:ro # the folder: a mount of the file alone would miss an editor's save
      - gateway:/data
    depends_on: [redis, api]
    stop_grace_period: 30s # longer than drain_timeout
    restart: unless-stopped

  redis:
    image: redis:7-alpine
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    volumes: ["redis:/data"]
    restart: unless-stopped

  api: # your service goes here
    image: python:3.13-slim
    command: [python, -m, http.server, "9000", --directory, /srv]

volumes:
  gateway:
  redis:
