"""The predicted roads that a reference map lacks."""
