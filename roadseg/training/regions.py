"""Reading the regions of a data set at the working scale, and choosing that scale."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import cv2
import numpy as np

from roadseg.data.index import MAX_REGION_SIDE_PX, DatasetIndex, Region
from roadseg.geo.resampling import Resampler, fill_nodata
from roadseg.graph.skeleton import measure_area_and_perimeter
from roadseg.prediction.metadata import MAX_SCALE, MIN_SCALE, ModelMetadata

AUTO_SCALES = (0.125, 0.25, 0.375, 0.5, 0.75)
MIN_AUTO_ROAD_PX = 6  # the narrowest that `auto` lets the typical road become
MAX_WIDTH_SAMPLE_COUNT = 16
MAX_WIDTH_SEARCH_COUNT = 200


class RegionView(NamedTuple):
    """A region, or under the leaky split one of its rotated copies."""

    region: Region
    angle_deg: int = 0


@dataclass(frozen=True)
class RegionReader:
    """Reads regions of `index`, resampled by `scale` after they are brought to `pixel_size_m`, if that is known."""

    index: DatasetIndex
    scale: float
    pixel_size_m: float | None

    def create_resampler(self, region: Region) -> Resampler:
        """Return the resampler between the pixels of `region` and working pixels."""
        return Resampler.from_scale(self.scale, region.record.pixel_size_m, self.pixel_size_m)

    def count_working_pixels(self, region: Region) -> int:
        """Return the area of `region` at the working scale."""
        height, width = self.create_resampler(region).get_working_shape(region.window.height, region.window.width)
        return height * width

    def resample_image(self, region: Region, pixels: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """Return the (H, W, 3) `pixels` of `region` at the working scale, with nodata filled as in prediction."""
        return fill_nodata(*self.create_resampler(region).resample_valid_to_working(pixels, valid))

    def read_channels(self, region: Region) -> tuple[np.ndarray, np.ndarray]:
        """Return (H, W, 4) uint8 red, green, blue and road fraction, and (H, W) bool validity, at the working scale."""
        pixels, road, valid = self.index.read(region)
        resampler = self.create_resampler(region)
        road_fraction, working_valid = resampler.resample_valid_to_working(road * np.uint8(255), valid)
        channels = cv2.merge([self.resample_image(region, pixels, valid), road_fraction])
        return channels, np.ascontiguousarray(working_valid)


def subdivide_regions(regions: Iterable[Region], pixel_size_m: float | None) -> list[Region]:
    """Cut `regions` into parts that fit in memory. Coarse imagery gets smaller parts, as resampling enlarges it."""
    parts = []
    for region in regions:
        enlargement = max(1, round(_get_relative_pixel_size(region, pixel_size_m)))
        parts += region.subdivide(MAX_REGION_SIDE_PX // enlargement)
    return parts


def get_whole_views(index: DatasetIndex) -> list[RegionView]:
    """Return views that cover every image of `index`."""
    regions = (Region(record, record.window) for record in index.records)
    return [RegionView(region) for region in subdivide_regions(regions, index.pixel_size_m)]


def find_region_with_road(index: DatasetIndex, regions: Sequence[Region], order: Iterable[int]) -> int | None:
    """Return the first index in `order` whose region has a road pixel, or None."""
    return next((int(position) for position in order if index.read(regions[position])[1].any()), None)


def estimate_scale(index: DatasetIndex, regions: Sequence[Region], road_region: Region, road_px: float) -> float:
    """Return the scale that makes the typical road nearest to `road_px` working pixels wide.

    Wide roads need few pixels and much context, and thin roads must not vanish.

    Args:
        index: The data set.
        regions: The training regions, of which a sample is measured.
        road_region: A region that is known to contain road.
        road_px: The preferred road width in working pixels.
    """
    order = np.random.default_rng(0).permutation(len(regions))[:MAX_WIDTH_SEARCH_COUNT]
    candidates = [road_region, *(regions[position] for position in order)]
    masks = ((region, index.read(region)[1]) for region in candidates)
    road_masks = ((region, road) for region, road in masks if road.any())
    total_area = total_perimeter = 0.0
    for region, road in islice(road_masks, MAX_WIDTH_SAMPLE_COUNT):
        area, perimeter = measure_area_and_perimeter(road)
        ratio = _get_relative_pixel_size(region, index.pixel_size_m)
        total_area += area * ratio**2
        total_perimeter += perimeter * ratio
    width_px = 2 * total_area / max(total_perimeter, 1)
    scales = [scale for scale in AUTO_SCALES if scale * width_px >= MIN_AUTO_ROAD_PX] or [1.0]
    return min(scales, key=lambda scale: abs(scale * width_px - road_px))


def convert_scale(metadata: ModelMetadata, pixel_size_m: float | None) -> float:
    """Return the scale at which a trained network sees imagery of `pixel_size_m` as it saw its own."""
    if not (metadata.pixel_size_m and pixel_size_m):
        return metadata.scale
    scale = metadata.scale * pixel_size_m / metadata.pixel_size_m
    return float(np.clip(round(scale, 3), MIN_SCALE, MAX_SCALE))


def _get_relative_pixel_size(region: Region, pixel_size_m: float | None) -> float:
    if not (region.record.pixel_size_m and pixel_size_m):
        return 1.0
    return float(np.mean(region.record.pixel_size_m)) / pixel_size_m
