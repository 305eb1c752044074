"""Code that runs inside the child processes: the only place where problems and kernels are loaded."""
