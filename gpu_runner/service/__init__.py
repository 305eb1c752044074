"""The runner: its jobs, and the service that takes them from the bus."""
