"""Takes `transformers` architectures and PyTorch's `module_db` through the back end, and compares them with eager."""
