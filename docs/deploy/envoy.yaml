# Envoy asks the gateway about each request, gRPC calls included: envoy -c envoy.yaml
# Change the certificate and the addresses of the two services.
#
# gateway.toml:   [decide]
#                 listen = "127.0.0.1:8081"
#                 proxy = "envoy"
#
# When the gateway is down, clients get 503. To serve them without limits or key checks instead,
# set failure_mode_allow to true.

static_resources:
  listeners:
    - address:
        socket_address: {address: 0.0.0.0, port_value: 443}
      filter_chains:
        - transport_socket:
            name: envoy.transport_sockets.tls
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
              common_tls_context:
                alpn_protocols: [h2, http/1.1]
                tls_certificates:
                  - certificate_chain: {filename: /etc/ssl/site.pem}
                    private_key: {filename: /etc/ssl/site.key}
          filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: edge
                use_remote_address: true  # or X-Forwarded-For would be only the client's word
                upgrade_configs: [{upgrade_type: websocket}]
                route_config:
                  virtual_hosts:
                    - name: app
                      domains: ["*"]
                      routes:
                        - match: {prefix: /, grpc: {}}
                          route: {cluster: grpc, timeout: 0s}
                        - match: {prefix: /}
                          route: {cluster: app, timeout: 0s}
                http_filters:
                  # Forged ones must not reach the app while the gateway is down either.
                  - name: envoy.filters.http.header_mutation
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
                      mutations:
                        request_mutations: [{remove: x-gateway-client}, {remove: x-gateway-tier}]
                  - name: envoy.filters.http.ext_authz
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
                      failure_mode_allow: false
                      status_on_error: {code: ServiceUnavailable}
                      # Any header may hold a key, or something that a limit counts by.
                      allowed_headers:
                        patterns: [{safe_regex: {regex: ".*"}}]
                      disallowed_headers:
                        patterns: [{exact: connection}, {exact: upgrade}]
                      http_service:
                        server_uri:
                          uri: http://gateway
                          cluster: gateway
                          timeout: 10s  # above the longest max_wait of any limit
                        authorization_response:
                          allowed_upstream_headers:
                            patterns: [{exact: x-gateway-client}, {exact: x-gateway-tier}]
                          allowed_client_headers_on_success:
                            patterns: [{prefix: ratelimit}, {prefix: x-ratelimit-}]
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: gateway
      connect_timeout: 1s
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          common_http_protocol_options: {idle_timeout: 60s}  # under the gateway's idle_timeout
          explicit_http_config: {http_protocol_options: {}}
      load_assignment:
        cluster_name: gateway
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8081}}}

    - name: app
      load_assignment:
        cluster_name: app
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9000}}}

    - name: grpc
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      load_assignment:
        cluster_name: grpc
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 50051}}}
