"""The code that a generated kernel carries with it."""
