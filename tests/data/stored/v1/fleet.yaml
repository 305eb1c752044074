teams:
  old:
    deployments:
      - {type: designer, replicas: {min: 1, max: 1}, concurrency: 4, limits: {memory: 256MB, cpus: 1, pids: 64}}
agents:
  solo: {type: verifier}
limits: {mailbox: 100, messages_per_minute: 1000, retention_days: 7}
