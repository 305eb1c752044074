"""Everything that needs a GPU, in slices that suit a machine which is lent for minutes and has no network."""
