"""The bus: durable mailboxes on Redis streams, behind a pub/sub protocol. docs/bus.md describes both."""
