# Build the Dockerfile's two targets and push them where the cluster can pull them. A new tag rolls the stack.
images:
  agent: fusewright-agent:latest
  runner: fusewright-runner:latest
  redis: redis:7
  pullPolicy: IfNotPresent
  pullSecrets: []  # Names of Secrets.

# The fleet file of docs/stack.md. A deployment's `limits` and `node_selector` override the defaults below.
fleet:
  teams:
    kernels:
      deployments:
        - type: planner
        - type: designer
        - type: kernel-gen
        - type: verifier
        - type: runner

orchestrator:
  replicas: 2
  serviceType: ClusterIP
  hosts: []  # Names that the dashboard is reached by, besides the Service's own.
  existingSecret: ""  # With the key `token`. Without it, a token is made.
  resources: {requests: {cpu: 250m, memory: 256Mi}, limits: {memory: 1Gi}}
  nodeSelector: {}
  tolerations: []

reconciler:
  replicas: 1
  resources: {requests: {cpu: 100m, memory: 128Mi}, limits: {memory: 1Gi}}
  nodeSelector: {}
  tolerations: []

agents:
  resources: {requests: {cpu: 50m, memory: 128Mi}, limits: {cpu: "1", memory: 256Mi}}
  nodeSelector: {}
  tolerations: []
  keysSecret: ""  # Its keys, such as ANTHROPIC_API_KEY, become the agents' variables. Runners never get them.
  # The text of a fusewright.toml. A key alone turns no hosted provider on: name each, as in `ladder = ["anthropic"]`.
  models: ""
  egress: [api.anthropic.com, api.openai.com]  # The hosts that agents may reach, through the proxy.

# The agents' folders: the relay, recordings and your skills. Runners get none of them.
folders:
  claim: ""  # A PersistentVolumeClaim of your own. Each of the next four is a folder in it, and is off while empty.
  relay: ""
  record: ""
  replay: ""
  skills: ""
  accessMode: ReadWriteOnce  # The claim's. All the agents then share a node. ReadWriteMany lets them spread.
  skillConfigMaps: []  # With no claim: each holds one skill, under the key SKILL.md.
  replayConfigMap: ""  # With no claim: it holds a recording's files.

# The orchestrator sends the whole stack's spans to an OpenTelemetry collector. See docs/telemetry.md.
telemetry:
  env: {}  # Such as OTEL_EXPORTER_OTLP_ENDPOINT: http://collector.monitoring:4318
  secret: ""  # Its keys, such as OTEL_EXPORTER_OTLP_HEADERS, become the orchestrator's variables.

ownAgents:
  files: {}  # File name to text, such as --set-file 'ownAgents.files.reviewer\.md=agents/reviewer.md'.
  secret: ""  # Its keys become their variables.
  # Each agent gets a PersistentVolumeClaim for /data, which outlives rollouts, the agent and the release.
  storage: 2Gi
  storageClassName: ""  # By default, Redis's.
  accessMode: ReadWriteOnce  # The pods of one claim then share a node. ReadWriteMany lets them spread.
  dataClaim: ""  # A claim of your own for all of them, in place of those. Give its `accessMode` above.
  resources: {requests: {cpu: 50m, memory: 256Mi}, limits: {cpu: "1", memory: 512Mi}}

runner:
  gpus: 0  # Of `gpuResource`, for each runner. It uses one.
  gpuResource: nvidia.com/gpu
  runtimeClassName: ""
  # Equal requests and limits, so that no neighbour can disturb a timing.
  resources: {requests: {cpu: "4", memory: 8Gi}, limits: {cpu: "4", memory: 8Gi}}
  workspace: 4Gi  # At three quarters of this, a runner restarts between jobs with an empty one.
  nodeSelector: {}
  tolerations: []

redis:
  storage: 8Gi
  storageClassName: ""
  fsync: always
  resources: {requests: {cpu: 250m, memory: 512Mi}, limits: {memory: 4Gi}}  # `maxmemory` follows the limit.
  nodeSelector: {}
  tolerations: []
  # With the keys orchestrator.url, reconciler.url, agent.url, runner.url, backup.url, remote.url and client.url.
  # Without it passwords are made, and kept across upgrades.
  existingSecret: ""
  external:
    enabled: false  # Use the Redis that `existingSecret` names, and start none.
    port: 6379  # For the network policies, like `to`.
    to: []  # NetworkPolicy peers. Empty is anywhere, on that port.
    caSecret: ""  # With the key ca.crt, for a rediss:// server with a private CA.

remoteRunners:
  enabled: false
  host: ""  # The name that they reach the Service by, which the certificate must be for.
  tlsSecret: ""  # Of type kubernetes.io/tls.
  serviceType: LoadBalancer
  from: [{ipBlock: {cidr: 0.0.0.0/0}}]

networkPolicy:
  enabled: true
  dashboardFrom: [{podSelector: {}}]  # Add your ingress controller. `kubectl port-forward` needs nothing.
  dns:
    ports: [53]
    to:  # Empty is anywhere, on those ports.
      - namespaceSelector: {}  # CoreDNS or kube-dns.
      # A resolver on the node is not a pod. NodeLocal DNSCache and GKE's Cloud DNS answer at link-local addresses,
      - ipBlock: {cidr: 169.254.0.0/16}
      # and NodeLocal DNSCache also at the DNS Service's own, which is in a private range or in GKE's.
      - ipBlock: {cidr: 10.0.0.0/8}
      - ipBlock: {cidr: 172.16.0.0/12}
      - ipBlock: {cidr: 192.168.0.0/16}
      - ipBlock: {cidr: 100.64.0.0/10}
      - ipBlock: {cidr: 34.118.224.0/20}
      - ipBlock: {cidr: "fc00::/7"}
  apiServer: {to: [], ports: [443, 6443]}
  collector: {to: [], ports: [4317, 4318, 443]}  # Opened to the orchestrator once `telemetry` is set.
  proxy: {to: [], ports: [443, 80]}  # Add the port of a local model server.
