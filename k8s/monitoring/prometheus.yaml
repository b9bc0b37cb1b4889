# To merge into the config of a Prometheus in the cluster. Mount the Secret's API key at that path.
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: outrider
    # /metrics is the whole cluster's, so one address is enough, and more would count twice.
    static_configs:
      - targets: [outrider-serve-svc.outrider.svc:8000]
    authorization:
      credentials_file: /etc/prometheus/secrets/outrider/api-key
