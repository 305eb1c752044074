"""The ways into a stack: the bus's bridge, and the operations with their HTTP routes."""
