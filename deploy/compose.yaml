# Needs tls/tls.crt, tls/tls.key and tls/ca.crt beside it, and GRAFANA_PASSWORD. See docs/operations.md.
name: veildex
services:
  veildex:
    build: {context: .., dockerfile: deploy/Dockerfile}
    image: veildex:0.1.0
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 5m # It erases what has been deleted before it exits.
    ports: ["7443:7443"]
    volumes:
      - veildex:/var/lib/veildex
      - ./tls:/etc/veildex/tls:ro # the folder, so that a replaced file is seen
  prometheus:
    image: prom/prometheus:v2.53.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    secrets: [ca.crt]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
  grafana:
    image: grafana/grafana:11.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana}
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/veildex.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/veildex.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/veildex.json:ro
secrets:
  ca.crt: {file: ./tls/ca.crt}
volumes:
  veildex:
  prometheus:
