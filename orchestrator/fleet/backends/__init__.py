"""What starts replicas: local processes, Docker or Kubernetes. Of the fleet, a backend knows only `spec`."""
