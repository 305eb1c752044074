"""Runs, their storage, the fleet and the API. It is private: the public surface is `fusewright`."""
