"""What a run does next, as a pure function of its record."""
