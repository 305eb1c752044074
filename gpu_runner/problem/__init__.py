"""Loads a problem, sizes it and draws its inputs."""
