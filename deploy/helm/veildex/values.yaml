image:
  repository: veildex # Build deploy/Dockerfile, and push it to your registry.
  tag: "" # the chart's appVersion if empty
tls:
  secret: veildex-tls # has tls.crt, tls.key and ca.crt, as cert-manager writes them
  mutual: false # Require of clients a certificate that ca.crt has signed.
settings: {} # of `veildex serve`, such as {threads: 4, erasure_deadline_s: 600}
storage:
  size: 20Gi
  className: ""
resources: # The memory limit counts mapped galleries: leave room for all of them.
  requests: {cpu: "2", memory: 2Gi}
metrics:
  namespace: monitoring # Metrics need no token and name the galleries, so only this may reach them.
  serviceMonitor: false # needs the Prometheus operator
  labels: {} # by which your Prometheus selects ServiceMonitors
