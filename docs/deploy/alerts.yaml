# Alerting rules for Prometheus. Add this file to its rule_files.
groups:
  - name: gateway
    rules:
      - alert: StoreIsDown
        expr: gateway_store_up < 1
        for: 1m
      - alert: StoreHasAFault
        expr: increase(gateway_store_faults_total[10m]) > 0
      - alert: PayingClientsAreRefused
        # Name every tier that does not pay. A client with no tier is in "default".
        expr: |
          sum by (limit, tier) (rate(gateway_decisions_total{outcome="refused", tier!~"anonymous|default|free"}[5m]))
            / sum by (limit, tier) (rate(gateway_decisions_total[5m])) > 0.05
        for: 10m
      - alert: GatewayIsShedding
        expr: rate(gateway_errors_total{error=~"queue_.*|overloaded|store_unavailable"}[5m]) > 0
        for: 5m
      - alert: UpstreamServerIsOut
        expr: gateway_upstream_up < 1
        for: 2m
      - alert: WorkersAreSaturated
        expr: rate(gateway_cpu_seconds_total[5m]) / gateway_workers > 0.8
        for: 10m
      - alert: ReloadFailed
        expr: increase(gateway_reloads_total{outcome="failed"}[10m]) > 0
      - alert: FleetConfigsDiffer
        expr: gateway_fleet_configs > 1
        for: 10m
      - alert: CostsAreNotReported
        expr: rate(gateway_costs_missing_total[15m]) > 0
        for: 15m
