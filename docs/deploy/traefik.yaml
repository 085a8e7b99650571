# Traefik asks the gateway about each request. This is dynamic configuration, for the file provider
# (--providers.file.filename=dynamic.yaml). Save it under that name: Traefik takes a traefik.yaml
# for its static configuration. Change the site's name, the certificate and the app's address.
#
# gateway.toml:   [decide]
#                 listen = "127.0.0.1:8081"
#                 proxy = "traefik"
#
# When the gateway is down, clients get 500.
#
# Behind a balancer, list it both in the gateway's trusted_proxies and in Traefik's static
# configuration: --entryPoints.NAME.forwardedHeaders.trustedIPs=10.0.0.0/8

http:
  routers:
    app:
      rule: Host(`example.com`)
      tls: {}
      middlewares: [gateway]  # before any that change the path
      service: app

  middlewares:
    gateway:
      chain:
        middlewares: [gateway-clean, gateway-ask]
    # A balancer passes these on from the client, and forwardAuth would take them for the request's.
    gateway-clean:
      headers:
        customRequestHeaders:
          X-Forwarded-Method: ""
          X-Forwarded-Uri: ""
          X-Forwarded-Host: ""
    gateway-ask:
      forwardAuth:
        address: http://127.0.0.1:8081/
        trustForwardHeader: true  # or all of a balancer's clients would share its address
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
