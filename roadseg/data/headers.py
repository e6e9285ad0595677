"""The checks of a data set that need only the files' headers and ends."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

import numpy as np
from rasterio.windows import Window

from roadseg.data.index import (
    MAX_COMPLETE_IMAGE_BYTES,
    MAX_COMPLETE_LABEL_BYTES,
    DatasetIndex,
    ReadOptions,
    SampleRecord,
)
from roadseg.data.labels.rasters import locate_label, read_last_block
from roadseg.data.pairs import Pair
from roadseg.errors import DataError, format_truncated_list
from roadseg.files import FileInfo
from roadseg.geo.bands import name_band_option
from roadseg.geo.reader import RasterReader
from roadseg.geo.resampling import PIXEL_SIZE_TOLERANCE

FORMAT_TRAILERS = {".png": b"IEND\xaeB`\x82", ".jpg": b"\xff\xd9", ".jpeg": b"\xff\xd9"}
DIGEST_ROW_COUNT = 8
MIN_PIXEL_SIZE_RATIO, MAX_PIXEL_SIZE_RATIO = 1 / 25, 10  # of an image's pixel size to the median


def read_record(pair: Pair, options: ReadOptions, get_label_checksum: Callable[[FileInfo], int]) -> SampleRecord:
    """Read and check the headers of an image and its label.

    Args:
        pair: The files.
        options: How they are read.
        get_label_checksum: `compute_label_checksum` with a cache, because many images may share one label.

    Returns:
        The record. Its `content` covers only the first rows of the image.

    Raises:
        DataError: A file is corrupt, or the label does not fit the image.
    """
    image, label = pair.image, pair.label
    with name_band_option("data.bands"), pair.open_raster(image) as raster:
        scene = RasterReader(raster, options.bands)
        read_last_block(scene.raster)
        if pair.has_vector_label and not scene.grid:
            raise DataError(
                f"{image.path} has no georeferencing, which the vector label {label.name} requires; "
                "use a GeoTIFF, or a raster label"
            )
        default_pixel_size = (options.pixel_size, options.pixel_size) if options.pixel_size else None
        image_checksum = image.compute_sampled_checksum(MAX_COMPLETE_IMAGE_BYTES)
        label_checksum = " ".join(str(get_label_checksum(file)) for file in (label, *pair.extra_labels))
        first_rows = Window(0, 0, scene.width, min(DIGEST_ROW_COUNT, scene.height))
        record = SampleRecord(
            pair,
            scene.window,
            scene.raster.count,
            scene.dtype,
            scene.grid,
            scene.grid.pixel_size_m if scene.grid else default_pixel_size,
            checksum=f"{image_checksum} {label_checksum}",
            content=compute_pixel_digest(scene, [first_rows]),
        )
    record.labeled_area = locate_label(record)
    return record


def compute_label_checksum(file: FileInfo) -> int:
    """Return a label's part of `SampleRecord.checksum`."""
    return file.compute_sampled_checksum(MAX_COMPLETE_LABEL_BYTES)


def is_truncated(file: FileInfo) -> bool:
    """Return whether a PNG or JPEG file lacks the bytes that end its format."""
    trailer = FORMAT_TRAILERS.get(file.suffix)
    if trailer is None or file.crc is not None:
        return False
    with open(file.path, "rb") as stream:
        stream.seek(max(0, file.size - len(trailer)))
        return stream.read() != trailer


def compute_pixel_digest(scene: RasterReader, windows: Iterable[Window]) -> str:
    """Return a digest of the size of `scene` and of its pixels in `windows`."""
    digest = hashlib.sha1(str(scene.window).encode())
    for window in windows:
        digest.update(scene.decode(window).data)
    return digest.hexdigest()


def compare_headers(index: DatasetIndex) -> None:
    """Check that the images of `index` agree in data type and pixel size, and add the results to `index`."""
    records = index.records
    names_by_dtype = defaultdict(list)
    for record in records:
        names_by_dtype[record.dtype].append(record.name)
    if len(names_by_dtype) > 1:
        listing = "; ".join(f"{dtype}: {format_truncated_list(names)}" for dtype, names in names_by_dtype.items())
        index.errors.append(f"the images mix bit depths ({listing}); convert them to one")
    index.summary |= {
        "pairs": f"{len(records)}, such as {records[0].name} with {records[0].pair.label.name}",
        "sizes": _format_frequencies(f"{record.window.width}x{record.window.height}" for record in records),
        "bands": _format_frequencies(f"{record.band_count} of {record.dtype}" for record in records),
        "pixel size": "unknown (set data.pixel_size)",
    }
    _compare_pixel_sizes(index)


def _compare_pixel_sizes(index: DatasetIndex) -> None:
    sizes = {record.name: record.pixel_size_m for record in index.records if record.pixel_size_m}
    if not sizes:
        return
    side_lengths = np.sqrt(np.prod(list(sizes.values()), axis=1))
    median = float(f"{np.quantile(side_lengths, 0.5, method='lower'):.4g}")
    index.pixel_size_m = median
    index.summary["pixel size"] = f"{median:g} m"
    if side_lengths.max() > (1 + PIXEL_SIZE_TOLERANCE) * side_lengths.min():
        index.summary["pixel size"] += f", resampled from {side_lengths.min():.3g} to {side_lengths.max():.3g} m"
    outliers = [
        name
        for name, size in sizes.items()
        if not MIN_PIXEL_SIZE_RATIO <= np.mean(size) / median <= MAX_PIXEL_SIZE_RATIO
    ]
    if outliers:
        index.errors.append(
            f"{format_truncated_list(outliers)}: the pixel size is too far from the median of {median:g} m; "
            "train on these images separately"
        )
    unknown = [record.name for record in index.records if not record.pixel_size_m]
    if unknown:
        index.errors.append(
            f"{format_truncated_list(unknown)}: no pixel size, unlike the other images; set data.pixel_size"
        )


def _format_frequencies(values: Iterable[str]) -> str:
    counts = Counter(values)
    if len(counts) == 1:
        return next(iter(counts))
    return format_truncated_list([f"{value} ({count})" for value, count in counts.most_common()], 4)
