# Traefik asks the gateway about each request. This is dynamic configuration, for the file provider
# (--providers.file.filename=traefik.yaml). Change the name, the certificate and the app's address.
#
# gateway.toml:   [decide]
#                 listen = "127.0.0.1:8081"
#                 proxy = "traefik"
#
# When the gateway is down, clients get 500.
#
# Untested: unlike the other three files, this one has never been run.

http:
  routers:
    app:
      rule: Host(`example.com`)
      tls: {}
      middlewares: [gateway]  # before any that change the path
      service: app

  middlewares:
    gateway:
      forwardAuth:
        address: http://127.0.0.1:8081/
        # When true, a client's own X-Forwarded-Uri may be taken for the request's.
        trustForwardHeader: false
        authResponseHeaders: [X-Gateway-Client, X-Gateway-Tier]

  services:
    app:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:9000

tls:
  certificates:
    - certFile: /etc/ssl/site.pem
      keyFile: /etc/ssl/site.key
