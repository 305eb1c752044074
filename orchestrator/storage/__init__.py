"""Where runs, verdicts and memory are kept, and their backups."""
