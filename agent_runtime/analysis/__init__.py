"""Performance analysis: readers turn profiles into digests, rules turn those into findings, and agents answer."""
