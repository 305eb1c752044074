"""The two ways to carry out a run's steps: in this process, or over the bus."""
