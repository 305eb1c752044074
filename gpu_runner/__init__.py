"""Everything that builds, runs and judges kernels. Private: the public surface is `fusewright`."""
