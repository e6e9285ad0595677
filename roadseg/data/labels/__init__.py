"""Reading labels in every format: rasters, vector files and the annotations of labeling tools."""
