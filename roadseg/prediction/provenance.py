"""The record in each output of what it was made from, which tells a current output from a stale or foreign one."""

import json
import re
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Self

import numpy as np
from rasterio.windows import Window

from roadseg.errors import DataError
from roadseg.geo.gdal import wrap_gdal_errors
from roadseg.geo.rasters import Raster, open_raster
from roadseg.geo.writer import ORIGIN_TAG, is_png_complete
from roadseg.hashing import compute_digest

GEOJSON_HEADER_BYTES = 200
_DIFFERENCES = ("another model", "other options", "an input that has changed, or another --aoi")
_VOLATILE_SIDECAR_SUFFIXES = (".aux.xml", ".ovr")  # viewers write these without changing the image


@dataclass(frozen=True)
class Provenance:
    """The digests that an output stores under `ORIGIN_TAG`, separated by spaces."""

    model_digest: str
    options_digest: str
    input_digest: str

    def __str__(self) -> str:
        return " ".join(astuple(self))

    @classmethod
    def from_output(cls, path: Path) -> Self | None:
        """Read the provenance of a raster or GeoJSON file. Return None unless `roadseg predict` wrote it."""
        if path.suffix == ".geojson":
            with path.open("rb") as stream:
                match = re.match(rf'{{"{ORIGIN_TAG}":"([\w ]+)"'.encode(), stream.read(GEOJSON_HEADER_BYTES))
            text = match[1].decode() if match else ""
        else:
            try:
                with open_raster(str(path.absolute())) as raster:
                    text = raster.tags().get(ORIGIN_TAG, "")
            except DataError:
                return None
        digests = text.split()
        return cls(*digests) if len(digests) == len(_DIFFERENCES) else None

    def describe_difference(self, other: "Provenance | None") -> str:
        """Say why an output with the provenance `other` does not match this one."""
        if other is None:
            return "not written by roadseg, or corrupt"
        comparisons = zip(_DIFFERENCES, astuple(self), astuple(other), strict=True)
        return "from " + " and ".join(difference for difference, own, theirs in comparisons if own != theirs)


def compute_input_digest(raster: Raster) -> str:
    """Return a digest of the name, georeferencing and orientation of an input, and of its files' sizes and times."""
    if raster.is_remote:  # GDAL exposes no size or time, but an edit to a compressed file moves its last block
        row, column = (np.array(raster.shape) - 1) // raster.block_shapes[0]
        with wrap_gdal_errors(raster.name, is_remote=True):
            extent = [raster.get_tag_item(f"BLOCK_{key}_{column}_{row}", "TIFF", 1) for key in ("OFFSET", "SIZE")]
        return compute_digest(raster.name, raster.shape, raster.crs, raster.transform, extent)
    names = dict.fromkeys([*raster.files, *raster.source_paths])
    paths = [Path(name) for name in names if not name.endswith(_VOLATILE_SIDECAR_SUFFIXES)]
    file_states = [(path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()]
    values = [Path(raster.name).name, file_states, raster.crs, raster.transform]
    if not raster.orientation.is_upright:
        values.append(astuple(raster.orientation))
    return compute_digest(*values)


def is_output_complete(path: Path) -> bool:
    """Return False if an output was truncated after it was written, for example by an interrupted copy."""
    if path.suffix == ".png":
        return is_png_complete(path)
    try:
        if path.suffix == ".geojson":
            json.loads(path.read_bytes())
        else:
            with open_raster(str(path.absolute())) as raster:  # a COG ends with the tile and mask of its last pixel
                last_pixel = Window(raster.width - 1, raster.height - 1, 1, 1)
                raster.read(window=last_pixel)
                raster.read_masks(1, window=last_pixel)
    except (ValueError, DataError):
        return False
    return True
