"""Code that runs in the child process that holds the problem."""
