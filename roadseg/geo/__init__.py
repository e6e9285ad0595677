"""Raster and vector I/O, georeferencing and resampling."""
