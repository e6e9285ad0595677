"""The command line: the only package that prints or changes process-wide state."""
