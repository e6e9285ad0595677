"""The defaults of `roadseg diff`. This module is separate so that `--help` imports no library."""

BUFFER_M = 7.0
MIN_LENGTH_M = 15.0
