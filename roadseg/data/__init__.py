"""Labeled data sets: discovering, validating, reading and splitting them."""

FOLD_COUNT = 5
