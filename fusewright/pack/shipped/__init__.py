"""The code that a package carries. It imports only torch and the standard library."""
