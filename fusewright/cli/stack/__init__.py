"""The commands that start a stack, talk to it and look after it."""
