"""The runner's side of kernel-gen's workbench: quick builds, checks and timings of a draft. They decide nothing."""
