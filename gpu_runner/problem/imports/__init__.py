"""The user's own modules that a problem imports: finding them, and importing them in a sandboxed child."""
