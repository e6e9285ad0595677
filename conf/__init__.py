"""Hydra configuration, shipped as `roadseg.conf`."""
