"""One reader for each profiler's or monitor's format."""
