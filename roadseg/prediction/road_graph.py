"""The road graph of a predicted scene."""

import mmap
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import shapely
from rasterio.windows import Window

from roadseg.geo.gdal import create_gdal_env
from roadseg.geo.grid import RasterGrid
from roadseg.geo.rasters import open_raster, subdivide_window
from roadseg.geo.resampling import CELL_PX, Resampler
from roadseg.geo.writer import ORIGIN_TAG
from roadseg.graph.features import MASK_ORIGIN_MEMBER, build_feature_collection, write_feature_collection
from roadseg.graph.skeleton import MaskSource
from roadseg.graph.tracing import RoadGraph, trace_road_graph
from roadseg.prediction.executors import map_with_prefetch
from roadseg.prediction.jobs import Job, OutputKind

STRIP_HEIGHT_PX = 1024
READ_WIDTH_PX = 1024


def trace_probability(path: Path, resampler: Resampler, threshold: float, bridge: bool) -> RoadGraph:
    """Trace a probability raster at or just below the working scale, since thinning costs the cube of the resolution.

    Args:
        path: A uint8 raster in which 255 is a probability of 1. Temporary files are created beside it.
        resampler: The resampler of the prediction.
        threshold: A probability above this is road.
        bridge: Whether to join the graph across short gaps.

    Returns:
        The graph, in the pixels of the raster.
    """
    with open_raster(str(path)) as raster:
        scene_size = np.array([raster.width, raster.height])
    cell_size = np.minimum([resampler.cell_width, resampler.cell_height], scene_size)
    factors = np.ceil(cell_size / CELL_PX).astype(int)
    reduced_size = scene_size // factors
    extent = Window(0, 0, *reduced_size.tolist())
    # MaskSource expects the threshold at 127.5.
    recentering_table = np.interp(np.arange(256), [0, 255 * threshold, 255], [0, 127.5, 255]).round().astype(np.uint8)

    # Tracing reads each pixel several times, so the reduced raster is stored uncompressed.
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        reduced_path = Path(directory, "reduced.raw")
        with reduced_path.open("wb") as stream:
            strips = subdivide_window(extent, extent.width, STRIP_HEIGHT_PX)
            for strip in map_with_prefetch(partial(_read_reduced, path, factors), strips):
                stream.write(cv2.LUT(strip, recentering_table).data)
        source = MaskSource("the prediction", extent, partial(_read_raw, reduced_path, extent), has_probability=True)
        graph = trace_road_graph(source, bridge)

    def convert_to_scene(points: np.ndarray) -> np.ndarray:
        return np.where(points >= reduced_size, scene_size, points * factors)  # points on the border stay on it

    lines = shapely.transform(graph.lines, convert_to_scene)
    return replace(graph, lines=lines, width_px=graph.width_px * np.sqrt(factors.prod()))


def _read_reduced(path: Path, factors: np.ndarray, strip: Window) -> np.ndarray:
    """Return a `strip` of the raster at `path`, after shrinking that by `factors`."""
    parts = []
    with create_gdal_env(), open_raster(str(path)) as raster:
        for window in subdivide_window(strip, READ_WIDTH_PX, strip.height):
            values = raster.read(1, window=Window(*np.multiply(window.flatten(), np.tile(factors, 2)).tolist()))
            parts.append(cv2.resize(values, (window.width, window.height), interpolation=cv2.INTER_AREA))
    return np.hstack(parts)


def _read_raw(path: Path, extent: Window, window: Window) -> np.ndarray:
    """Read a window of a file of bytes in row-major order. A lasting memory map would make the whole file resident."""
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return np.frombuffer(content, np.uint8).reshape(extent.height, extent.width)[window.toslices()].copy()


def write_road_graph(
    path: Path, graph: RoadGraph, grid: RasterGrid | None, pixel_size_m: float | None, job: Job
) -> None:
    """Write `graph` as GeoJSON, after the provenance of `job`'s road graph and mask.

    Args:
        path: The file to write.
        graph: The graph, in scene pixels.
        grid: The scene's grid. Without one, coordinates stay in pixels.
        pixel_size_m: The pixel size of a scene without a grid, if known.
        job: The job that the graph belongs to.
    """
    provenance = {
        ORIGIN_TAG: str(job.get_provenance(OutputKind.ROADS)),
        MASK_ORIGIN_MEMBER: str(job.get_provenance(OutputKind.MASK)),
    }
    collection = build_feature_collection(graph, grid, pixel_size_m, tile_name=provenance[MASK_ORIGIN_MEMBER])
    write_feature_collection(provenance | collection, path)
