"""The HTTP server: the operations as routes, the live stream, metrics and the dashboard."""
