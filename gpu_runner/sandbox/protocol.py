"""The wire's error. It is apart from `wire`, so that the supervisor can name it before torch is imported."""


class ProtocolError(Exception):
    """The other side sent something that is not a message."""
