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
cluster: # Members that each hold all the data, in place of one server. See docs/cluster.md.
  enabled: false # The certificate in tls.secret must then also name *.RELEASE-members.NAMESPACE.svc.
  members: 3 # When you lower it, run `veildex cluster remove` on each member that goes, one at a time.
  name: "" # in etcd, which may keep several; NAMESPACE.RELEASE if empty
  secret: veildex-cluster # has the key `secret`: 32 bytes or more, as from `openssl rand -hex 32`
  topologyKey: kubernetes.io/hostname # No two members share a value of this node label. Empty allows it.
  etcd: # Your own, with auto-compaction on: every commit writes to it.
    urls: [] # such as [https://etcd-0.etcd:2379, https://etcd-1.etcd:2379, https://etcd-2.etcd:2379]
    secret: veildex-etcd # has ca.crt, which signs etcd's certificates
    mutual: true # Show etcd the tls.crt and tls.key of that secret.
