"""Three operators as engineers write them, which Fusewright takes as they are."""
