"""The workflow of a run, its record and its driver. Private: the public surface is `fusewright`."""
