"""Fingerprints of a model's training images, which identify those images in another data set.

The stored form is a compressed NumPy archive without pickles. It holds hashes and coordinates, but no pixels.
"""

import io
import zipfile
import zlib
from collections.abc import Iterable, Iterator

import numpy as np
import shapely
from affine import Affine
from rasterio.warp import transform as transform_coordinates
from rasterio.windows import Window

from roadseg.data.index import DatasetIndex, Region, SampleRecord
from roadseg.data.leaks import polar
from roadseg.data.leaks.descriptors import THUMBNAIL_PX, ImageDescriptor, describe_images
from roadseg.data.leaks.hamming import compute_distances
from roadseg.data.leaks.keypoints import KEYPOINT_DTYPE, find_candidate_pairs, register_keypoints
from roadseg.data.leaks.layout import compute_inset_corners
from roadseg.data.leaks.thumbnails import is_mask_distinctive
from roadseg.errors import ModelError
from roadseg.geo.grid import RasterGrid
from roadseg.geo.pixel_area import convert_window_to_box

# Models store these layouts. Changing a field, or how it is computed, needs new array names.
ENTRIES_NAME = "entries_v1"
KEYPOINTS_NAME = "keypoints_v1"
ENTRY_DTYPE = np.dtype(
    [
        ("signature", "u1", polar.SIGNATURE_BYTES),  # all zero for an image without a descriptor
        ("code", "<u8"),  # the invariant code, or without a descriptor the file's checksum
        ("mask_digest", "<u4"),  # zero unless the label is distinctive
        ("extent", "<f4", 4),  # the region's left, top, right and bottom, as fractions of the image
        ("corners", "<i4", (4, 2)),  # its longitudes and latitudes; all zero without georeferencing
        ("working_size", "<u2", 2),
        ("keypoint_count", "<u2"),
    ]
)
UNITS_PER_DEGREE = 10**7
MAX_KEYPOINT_ENTRY_COUNT = 250  # a larger set is stored without keypoints, which take about 3 kB an image
MAX_STORED_BYTES = 2**28  # after decompression
CANDIDATE_COUNT = 16
MIN_SIGNATURE_CORRELATION = 0.4  # unrelated images reach about 0.3, and copies about 0.8
MIN_INLIER_COUNT = 8
MATCH_MARGIN_FRACTION = 0.01  # of the image's side, for the error of a transform that was estimated from pixels


def serialize_fingerprints(index: DatasetIndex, records: Iterable[SampleRecord | Region]) -> bytes:
    """Describe images in about 80 bytes each, and a small set in more detail.

    Args:
        index: The data set.
        records: Its images, or regions of them such as `Split.train`. The rest of a region's image stays unknown.

    Returns:
        The bytes for `find_known_regions`.
    """
    regions = [each if isinstance(each, Region) else each.whole_region for each in records]
    descriptors = describe_images(index, list(dict.fromkeys(region.record for region in regions)))
    entries = np.zeros(len(regions), ENTRY_DTYPE)
    keypoint_sets = [np.empty(0, KEYPOINT_DTYPE)]
    for entry, region in zip(entries, regions, strict=True):
        record = region.record
        size = record.window.width, record.window.height
        (top, bottom), (left, right) = region.window.toranges()
        entry["extent"] = np.divide([left, top, right, bottom], 2 * size)
        if record.grid:
            entry["corners"] = np.round(UNITS_PER_DEGREE * _locate_corners(record.grid, region.window))
        descriptor = descriptors.get(record)
        if not descriptor:
            entry["code"] = _compute_file_digest(record)
            continue
        spectrum = polar.compute_spectrum(descriptor.texture)
        entry["signature"] = polar.pack_spectrum(spectrum)
        entry["code"] = polar.compute_invariant_code(spectrum)
        entry["mask_digest"] = _compute_mask_digest(descriptor.mask) if region.window == record.window else 0
        if len(regions) <= MAX_KEYPOINT_ENTRY_COUNT:
            entry["working_size"] = np.round(descriptor.to_working @ size)
            entry["keypoint_count"] = len(descriptor.keypoints)
            keypoint_sets.append(descriptor.keypoints)
    return _write_archive(entries, keypoint_sets)


def merge_fingerprints(*stored: bytes) -> bytes:
    """Combine results of `serialize_fingerprints`, keeping one of each repeated image.

    Raises:
        ModelError: One of them is corrupt.
    """
    merged: dict[bytes, np.ndarray] = {}
    for entries, keypoint_sets in map(_read_archive, stored):
        merged.update(zip((entry.tobytes() for entry in entries), keypoint_sets, strict=True))
    return _write_archive(np.frombuffer(b"".join(merged), ENTRY_DTYPE), [np.empty(0, KEYPOINT_DTYPE), *merged.values()])


def find_known_regions(index: DatasetIndex, stored: bytes) -> set[Region]:
    """Find the parts of a data set that repeat or overlap stored images.

    Args:
        index: The data set.
        stored: The result of `serialize_fingerprints` or `merge_fingerprints`.

    Returns:
        The bounding rectangle of each overlap, for the `training_only` argument of `DataConfig.create_split`.

    Raises:
        ModelError: `stored` is corrupt.
    """
    entries, keypoint_sets = _read_archive(stored)
    if not len(entries):
        return set()
    descriptors = describe_images(index, index.records)
    outlines = [*_match_footprints(index.records, entries), *_match_keypoints(descriptors, entries, keypoint_sets)]
    for record in index.records:
        outlines += [(record, outline) for outline in _match_whole_image(record, descriptors.get(record), entries)]
    regions = set()
    for record, outline in outlines:
        overlap = outline.intersection(shapely.Polygon(compute_inset_corners(record.window)))
        if overlap.area > 0:
            left, top, right, bottom = map(round, overlap.bounds)
            regions.add(Region(record, Window(left, top, max(1, right - left), max(1, bottom - top))))
    return regions


def _match_footprints(
    records: list[SampleRecord], entries: np.ndarray
) -> Iterator[tuple[SampleRecord, shapely.Polygon]]:
    corners = entries["corners"][entries["corners"].any(axis=(1, 2))] / UNITS_PER_DEGREE
    if not len(corners):
        return
    tree = shapely.STRtree(shapely.polygons(np.unwrap(corners, period=360, axis=1)))
    for record in records:
        if not record.grid:
            continue
        footprint = np.unwrap(_locate_corners(record.grid, record.window), period=360, axis=0)
        wrapped_footprints = shapely.polygons([footprint + np.array([shift, 0]) for shift in (-360, 0, 360)])
        _, entry_indices = tree.query(wrapped_footprints, "intersects")
        for entry_corners in corners[entry_indices]:
            projected = np.array(transform_coordinates("EPSG:4326", record.grid.crs, *entry_corners.T))
            yield record, shapely.multipoints(np.column_stack(~record.grid.transform @ projected)).convex_hull


def _match_keypoints(
    descriptors: dict[SampleRecord, ImageDescriptor], entries: np.ndarray, keypoint_sets: list[np.ndarray]
) -> Iterator[tuple[SampleRecord, shapely.Polygon]]:
    entry_indices = np.flatnonzero(entries["keypoint_count"])
    if not len(entry_indices):
        return
    records = list(descriptors)
    all_sets = [descriptors[record].keypoints for record in records] + [keypoint_sets[index] for index in entry_indices]
    for first, second, is_mirrored in find_candidate_pairs(all_sets):
        if not first < len(records) <= second:
            continue
        registration = register_keypoints(all_sets[first], all_sets[second], is_mirrored)
        if registration and registration.inlier_count >= MIN_INLIER_COUNT:
            record = records[first]
            entry = entries[entry_indices[second - len(records)]]
            transform = ~descriptors[record].to_working @ registration.transform @ Affine.scale(*entry["working_size"])
            yield record, _transform_extent(entry["extent"], transform)


def _match_whole_image(
    record: SampleRecord, descriptor: ImageDescriptor | None, entries: np.ndarray
) -> Iterator[shapely.Polygon]:
    to_pixels = Affine.scale(record.window.width, record.window.height)
    if not descriptor:
        for entry in entries[entries["code"] == _compute_file_digest(record)]:
            yield _transform_extent(entry["extent"], to_pixels)
        return
    mask_digest = _compute_mask_digest(descriptor.mask)
    if mask_digest and mask_digest in entries["mask_digest"]:
        yield convert_window_to_box(record.window)
    spectrum = polar.compute_spectrum(descriptor.texture)
    distances = compute_distances(entries["code"], np.array(polar.compute_invariant_code(spectrum)))
    candidates = entries[np.argsort(distances, kind="stable")[:CANDIDATE_COUNT]]
    best_index, correlation, rotation = polar.find_best_rotation(
        spectrum, polar.unpack_spectra(candidates["signature"])
    )
    if correlation >= MIN_SIGNATURE_CORRELATION:
        transform = ~descriptor.to_thumbnail @ rotation @ Affine.scale(THUMBNAIL_PX)
        for entry in entries[entries["code"] == candidates["code"][best_index]]:  # all the regions of that image
            yield _transform_extent(entry["extent"], transform)


def _transform_extent(extent: np.ndarray, transform: Affine) -> shapely.Polygon:
    outline = shapely.box(*extent).buffer(-MATCH_MARGIN_FRACTION)
    return shapely.affinity.affine_transform(outline, transform.to_shapely())


def _locate_corners(grid: RasterGrid, window: Window) -> np.ndarray:
    """Return the longitudes, from -180 to 180, and the latitudes of the inset corners of `window`."""
    longitudes, latitudes = transform_coordinates(
        grid.crs, "EPSG:4326", *grid.project_pixels(compute_inset_corners(window))
    )
    return np.column_stack([(np.array(longitudes) + 180) % 360 - 180, latitudes])


def _compute_file_digest(record: SampleRecord) -> int:
    image_checksum, *_ = record.checksum.split()
    return zlib.crc32(f"{image_checksum} {record.content}".encode())


def _compute_mask_digest(mask: np.ndarray) -> int:
    """Return a digest that flips and quarter turns preserve, or 0 if other locations could have the same mask."""
    if not is_mask_distinctive(mask):
        return 0
    road = mask > mask.max() / 2
    return min(zlib.crc32(np.rot90(variant, turns).tobytes()) for variant in (road, road.T) for turns in range(4))


def _write_archive(entries: np.ndarray, keypoint_sets: list[np.ndarray]) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **{ENTRIES_NAME: entries, KEYPOINTS_NAME: np.concatenate(keypoint_sets)})  # type: ignore[arg-type]
    return buffer.getvalue()


def _read_archive(stored: bytes) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the entries, and the keypoints of each."""
    try:
        if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(stored)).infolist()) > MAX_STORED_BYTES:
            raise ValueError(f"they exceed {MAX_STORED_BYTES} bytes")
        with np.load(io.BytesIO(stored), allow_pickle=False) as archive:
            entries, keypoints = archive[ENTRIES_NAME], archive[KEYPOINTS_NAME]
        if (entries.dtype, entries.ndim, keypoints.dtype) != (ENTRY_DTYPE, 1, KEYPOINT_DTYPE):
            raise ValueError("an array has an unexpected type")
        if keypoints.shape != (entries["keypoint_count"].sum(),) or not np.isfinite(entries["extent"]).all():
            raise ValueError("the arrays are inconsistent")
    except (
        ValueError,
        KeyError,
        EOFError,
        OSError,
        RuntimeError,
        MemoryError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise ModelError(
            f"the model's fingerprints of its training images are corrupt ({error}); copy the model again"
        ) from error
    return entries, np.split(keypoints, np.cumsum(entries["keypoint_count"], dtype=int))[:-1]
