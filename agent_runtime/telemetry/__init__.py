"""Runs, steps, tool calls and model calls as OpenTelemetry spans."""
