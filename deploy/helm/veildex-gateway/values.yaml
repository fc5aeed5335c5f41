# Install it where the application runs, and where the server's operators cannot read secrets.
image:
  repository: veildex-gateway # Build deploy/Dockerfile.gateway, and push it to your registry.
  tag: "" # the chart's appVersion if empty
replicas: 2
keys:
  secret: veildex-keys
  files: [gallery.key] # of that secret; during a renewal, both
tls:
  secret: veildex-gateway-tls # has the gateway's own tls.crt and tls.key
server:
  addresses: [] # such as [faces.biometrics.svc:7443], or a cluster's members
  secret: veildex-server-ca # has ca.crt, which signs the server's certificate
  mutual: false # Show the server the tls.crt and tls.key of that secret.
settings: {threads: 2} # of `veildex gateway`, such as {face_model: sface, timeout_s: 10}
modelsClaim: "" # Mounted at /var/cache/veildex, for face models. If empty, each pod downloads its own.
resources:
  requests: {cpu: "1", memory: 1Gi}
