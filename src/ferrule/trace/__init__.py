"""Render the events of a run as terminal output, HTML or OpenTelemetry spans."""
