"""The small scene that the prediction tests share."""

import json
from pathlib import Path

import numpy as np
import rasterio
import shapely
from affine import Affine
from helpers import UTM, save_image
from rasterio.warp import transform_geom

ROAD = np.zeros((37, 53), bool)
ROAD[:, 16:27] = ROAD[32:] = True
IMAGE = np.where(ROAD[..., None], 220, 30).repeat(3, 2).astype(np.uint8)


def list_outputs(directory="out"):
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).rglob("*") if path.is_file())


def write_vrt(path, source_name, height=37, width=53):
    """Write a one-band VRT of `source_name`, which is relative to the VRT unless it is a URL."""
    relative = int("://" not in source_name)
    source = f'<SourceFilename relativeToVRT="{relative}">{source_name}</SourceFilename><SourceBand>1</SourceBand>'
    band = f'<VRTRasterBand dataType="Byte" band="1"><SimpleSource>{source}</SimpleSource></VRTRasterBand>'
    Path(path).write_text(f'<VRTDataset rasterXSize="{width}" rasterYSize="{height}">{band}</VRTDataset>')
    return Path(path)


def generate_noise(height, width, seed=0):
    """Return RGB noise without pure black or white. The test model finds road where its red band exceeds 127."""
    return np.random.default_rng(seed).integers(1, 255, (height, width, 3), np.uint8)


def save_crop(path, pixels, left=0, top=0, **options):
    """Write `pixels` as a GeoTIFF whose corner is at the given column and row of the `UTM` grid."""
    profile = UTM | {"transform": UTM["transform"] @ Affine.translation(left, top)}
    return save_image(Path(path), pixels, **profile | options)


def write_area(path, *polygons):
    """Write `polygons`, given in the columns and rows of the `UTM` grid, as GeoJSON in longitude and latitude."""
    polygons = shapely.transform(polygons, lambda points: np.column_stack(UTM["transform"] @ points.T))
    geometries = [transform_geom(UTM["crs"], "EPSG:4326", polygon.__geo_interface__) for polygon in polygons]
    features = [{"type": "Feature", "properties": {}, "geometry": geometry} for geometry in geometries]
    Path(path).write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return Path(path)


def load_mask(path):
    """Return the road pixels and the valid pixels of a GeoTIFF."""
    with rasterio.open(path) as raster:
        return raster.read(1) > 0, raster.read_masks(1) > 0
