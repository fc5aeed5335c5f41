# For the application's host, and never the server's: the gateway holds the key. See docs/gateway.md.
# Needs VEILDEX_SERVER, and a folder gateway/ beside it that user 10001 can read, with gallery.key,
# tls.crt and tls.key (the gateway's own) and ca.crt (which signs the server's).
name: veildex-gateway
services:
  gateway:
    build: {context: .., dockerfile: deploy/Dockerfile.gateway}
    image: veildex-gateway:0.1.0
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits: {core: 0} # A core dump would hold the key.
    stop_grace_period: 15s
    ports: ["127.0.0.1:8443:8443"]
    environment:
      VEILDEX_SERVER: ${VEILDEX_SERVER:?name the server as HOST:PORT}
    command:
      - --key=/etc/veildex/gallery.key # During a renewal, add a line for the new key.
      - --tls-ca=/etc/veildex/ca.crt
      - --listen=[::]:8443
      - --tls-certificate=/etc/veildex/tls.crt
      - --tls-key=/etc/veildex/tls.key
    volumes:
      - models:/var/cache/veildex
      - ./gateway:/etc/veildex:ro # the folder, so that a replaced certificate is seen
volumes:
  models:
