# For compose.cluster.yaml.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: veildex
    scheme: https
    tls_config:
      ca_file: /run/secrets/ca.crt
    static_configs:
      - targets: ["veildex-1:9464", "veildex-2:9464", "veildex-3:9464"]
