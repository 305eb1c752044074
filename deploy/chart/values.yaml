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
  models: ""  # The text of a fusewright.toml.
  egress: [api.anthropic.com, api.openai.com]  # The hosts that agents may reach, through the proxy.

ownAgents:
  files: {}  # File name to text, such as --set-file 'ownAgents.files.reviewer\.md=agents/reviewer.md'.
  secret: ""  # Its keys become their variables.
  dataClaim: ""  # A PersistentVolumeClaim for /data. Without one, their files go with the pod.
  resources: {requests: {cpu: 50m, memory: 256Mi}, limits: {cpu: "1", memory: 512Mi}}

runner:
  gpus: 0  # Of `gpuResource`, for each runner. It uses one.
  gpuResource: nvidia.com/gpu
  runtimeClassName: ""
  # Equal requests and limits, so that no neighbour can disturb a timing.
  resources: {requests: {cpu: "4", memory: 8Gi}, limits: {cpu: "4", memory: 8Gi}}
  workspace: 4Gi
  nodeSelector: {}
  tolerations: []

redis:
  storage: 8Gi
  storageClassName: ""
  fsync: always
  resources: {requests: {cpu: 250m, memory: 512Mi}, limits: {memory: 4Gi}}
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
  apiServer: {to: [], ports: [443, 6443]}
  proxy: {to: [], ports: [443, 80]}  # Add the port of a local model server.
