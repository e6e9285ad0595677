"""The public `vectorize` function."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.windows import Window

from roadseg.data.labels.values import ValueChoice
from roadseg.data.masks import MaskInput, infer_mask_encodings, open_mask_path, read_mask
from roadseg.errors import OutputError
from roadseg.geo.grid import RasterGrid, validate_pixel_size
from roadseg.geo.rasters import open_raster
from roadseg.graph.features import build_feature_collection, validate_output_suffix, write_feature_collection
from roadseg.graph.skeleton import MaskSource
from roadseg.graph.tracing import trace_road_graph

logger = logging.getLogger(__name__)


def vectorize(
    mask: MaskInput,
    out: str | Path | None = None,
    *,
    pixel_size_m: float | None = None,
    road_value: ValueChoice = None,
    bridge: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Trace the road graph of a mask or a probability raster.

    Args:
        mask: A raster file or a 2-D array.
        out: A .geojson or .gpkg file to write.
        pixel_size_m: The pixel size of a mask without georeferencing, for lengths and widths in meters.
        road_value: The class or color of road, or a list of them. By default it is inferred.
        bridge: Whether to join dead ends that face each other across a short gap.
        overwrite: Whether to replace an existing `out`.

    Returns:
        A GeoJSON FeatureCollection with one feature for each road between junctions.

    Raises:
        ConfigError: An argument is invalid.
        DataError: The mask is unreadable, ambiguous or beyond a limit.
        OutputError: `out` exists and `overwrite` is False.
    """
    validate_pixel_size(pixel_size_m)
    if out is not None:
        validate_output_suffix(Path(out))
        if Path(out).exists() and not overwrite:
            raise OutputError(f"{out} exists already; choose another name, or add --overwrite")
    with open_mask_path(mask) as path, open_raster(path) as raster:
        encoding = infer_mask_encodings([path], road_value)[path]
        logger.info("Mask: %s", encoding.description)

        def read_window(window: Window) -> np.ndarray:
            road, _ = read_mask(raster, encoding, window)
            return road * np.uint8(255)

        source = MaskSource(path, Window(0, 0, raster.width, raster.height), read_window)
        graph = trace_road_graph(source, bridge)
        tile_name = None if out is None else str(Path(out).absolute())
        collection = build_feature_collection(graph, RasterGrid.from_raster(raster), pixel_size_m, tile_name)
    if out is not None:
        write_feature_collection(collection, Path(out))
    return collection
