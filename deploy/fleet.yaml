# The fleet of `docker compose up`. Save a change and it is rolled out; docs/stack.md has every key.
teams:
  kernels:
    deployments:
      - type: planner
      - type: designer
      - type: kernel-gen
      - type: verifier
      - type: runner
