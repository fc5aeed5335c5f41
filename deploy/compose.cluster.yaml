# Three members and three etcd nodes. On one host they survive the loss of a container, not of the host.
# Run ./make-secrets.sh first, and set GRAFANA_PASSWORD. See docs/cluster.md.
name: veildex-cluster

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-etcd: &etcd
  <<: *confined
  image: gcr.io/etcd-development/etcd:v3.5.21
  networks: [etcd]
x-etcd-settings: &etcd-settings
  ETCD_DATA_DIR: /var/lib/etcd/data
  ETCD_INITIAL_CLUSTER: etcd-1=https://etcd-1:2380,etcd-2=https://etcd-2:2380,etcd-3=https://etcd-3:2380
  ETCD_LISTEN_CLIENT_URLS: https://0.0.0.0:2379
  ETCD_LISTEN_PEER_URLS: https://0.0.0.0:2380
  ETCD_CERT_FILE: /etc/etcd/tls/tls.crt
  ETCD_KEY_FILE: /etc/etcd/tls/tls.key
  ETCD_TRUSTED_CA_FILE: /etc/etcd/tls/ca.crt
  ETCD_CLIENT_CERT_AUTH: "true"
  ETCD_PEER_CERT_FILE: /etc/etcd/tls/tls.crt
  ETCD_PEER_KEY_FILE: /etc/etcd/tls/tls.key
  ETCD_PEER_TRUSTED_CA_FILE: /etc/etcd/tls/ca.crt
  ETCD_PEER_CLIENT_CERT_AUTH: "true"
  # Each commit adds a revision, and veildex reads only the latest. Without this etcd fills, and writes stop.
  ETCD_AUTO_COMPACTION_MODE: revision
  ETCD_AUTO_COMPACTION_RETENTION: "1000"

x-member: &member
  <<: *confined
  image: veildex:0.1.0
  pull_policy: never # veildex-1 builds it.
  stop_grace_period: 5m # It erases what has been deleted before it exits.
  networks: [default, etcd]
  depends_on: [etcd-1, etcd-2, etcd-3] # so that etcd stops last
  environment:
    VEILDEX_SERVE_CLUSTER_SECRET: /etc/veildex/cluster/secret
    VEILDEX_SERVE_CLUSTER_CA: /etc/veildex/tls/ca.crt
    VEILDEX_SERVE_ETCD: https://etcd-1:2379,https://etcd-2:2379,https://etcd-3:2379
    VEILDEX_SERVE_ETCD_CA: /etc/veildex/etcd/ca.crt
    VEILDEX_SERVE_ETCD_CERTIFICATE: /etc/veildex/etcd/tls.crt
    VEILDEX_SERVE_ETCD_KEY: /etc/veildex/etcd/tls.key

services:
  etcd-1:
    <<: *etcd
    environment:
      <<: *etcd-settings
      ETCD_NAME: etcd-1
      ETCD_ADVERTISE_CLIENT_URLS: https://etcd-1:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: https://etcd-1:2380
    volumes: ["etcd-1:/var/lib/etcd", "./secrets/etcd:/etc/etcd/tls:ro"]
  etcd-2:
    <<: *etcd
    environment:
      <<: *etcd-settings
      ETCD_NAME: etcd-2
      ETCD_ADVERTISE_CLIENT_URLS: https://etcd-2:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: https://etcd-2:2380
    volumes: ["etcd-2:/var/lib/etcd", "./secrets/etcd:/etc/etcd/tls:ro"]
  etcd-3:
    <<: *etcd
    environment:
      <<: *etcd-settings
      ETCD_NAME: etcd-3
      ETCD_ADVERTISE_CLIENT_URLS: https://etcd-3:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: https://etcd-3:2380
    volumes: ["etcd-3:/var/lib/etcd", "./secrets/etcd:/etc/etcd/tls:ro"]
  veildex-1:
    <<: *member
    build: {context: .., dockerfile: deploy/Dockerfile}
    pull_policy: build
    command: [serve, --member=veildex-1, "--advertise=veildex-1:7443"]
    ports: ["7443:7443"]
    volumes:
      - veildex-1:/var/lib/veildex
      - ./secrets/tls:/etc/veildex/tls:ro
      - ./secrets/cluster:/etc/veildex/cluster:ro
      - ./secrets/etcd-client:/etc/veildex/etcd:ro
  veildex-2:
    <<: *member
    command: [serve, --member=veildex-2, "--advertise=veildex-2:7443"]
    ports: ["7444:7443"]
    volumes:
      - veildex-2:/var/lib/veildex
      - ./secrets/tls:/etc/veildex/tls:ro
      - ./secrets/cluster:/etc/veildex/cluster:ro
      - ./secrets/etcd-client:/etc/veildex/etcd:ro
  veildex-3:
    <<: *member
    command: [serve, --member=veildex-3, "--advertise=veildex-3:7443"]
    ports: ["7445:7443"]
    volumes:
      - veildex-3:/var/lib/veildex
      - ./secrets/tls:/etc/veildex/tls:ro
      - ./secrets/cluster:/etc/veildex/cluster:ro
      - ./secrets/etcd-client:/etc/veildex/etcd:ro
  prometheus:
    image: prom/prometheus:v2.53.0
    restart: unless-stopped
    command: [--config.file=/etc/prometheus/prometheus.cluster.yml, --storage.tsdb.path=/prometheus]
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
networks:
  default:
  etcd: {internal: true}
secrets:
  ca.crt: {file: ./secrets/tls/ca.crt}
volumes:
  etcd-1:
  etcd-2:
  etcd-3:
  veildex-1:
  veildex-2:
  veildex-3:
  prometheus:
