"""Conversion of a road mask to a road graph."""
