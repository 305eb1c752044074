"""What starts replicas: Docker, or local processes."""
