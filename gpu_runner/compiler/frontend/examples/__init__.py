"""Exports a live module for all of its example calls, and for the sizes that its caller lets vary."""
