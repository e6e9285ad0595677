"""Metrics, the `evaluate` command and the HTML report."""
