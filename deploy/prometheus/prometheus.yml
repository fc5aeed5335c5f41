# For the Compose file. For a server on loopback, drop `scheme` and `tls_config`, and use 127.0.0.1:9464.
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
      - targets: ["veildex:9464"]
