"""Agents, their tools and the contracts between them. Private: the public surface is `fusewright`."""
