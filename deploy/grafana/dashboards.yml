apiVersion: 1
providers:
  - {name: veildex, type: file, options: {path: /etc/grafana/dashboards}}
