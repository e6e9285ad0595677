"""Digests that identify a data set. Stored runs hold them, so a released digest must never change."""

import zlib
from collections.abc import Iterable
from math import ceil

from roadseg.data.index import MAX_COMPLETE_IMAGE_BYTES, DatasetIndex, SampleRecord
from roadseg.data.labels.encoding import LabelEncoding
from roadseg.data.labels.values import COLOR_OFFSET, list_choices
from roadseg.files import FileInfo, find_sidecar
from roadseg.hashing import compute_digest
from roadseg.parallel import thread_map

MAX_CHECKSUM_BYTES = 2 * 2**30  # of a data set's large images; reading them takes a few seconds
TRANSFORM_DIGITS = 10
VERSION_1_MAX_LISTED_VALUES = 20
VERSION_1_ROAD_WIDTH_M = 4


def compute_version_1_digest(index: DatasetIndex) -> str:
    """Return the digest that a run directory of format version 1 stores in `run.json`."""
    return compute_digest([(record.name, record.checksum, record.pixel_size_m) for record in index.records])


def compute_content_digest(index: DatasetIndex) -> str:
    """Return the digest that a new run stores in `run.json`, and that must be unchanged for the run to resume.

    It covers every byte of the labels. It covers every byte of the images too, unless those that
    `SampleRecord.checksum` only samples exceed `MAX_CHECKSUM_BYTES` together; then it covers about that many bytes,
    evenly spaced. It covers no modification time, which copying changes, and no value that PROJ computes, because those
    differ between builds.
    """
    images = {record.pair.image for record in index.records}
    files = images | {file for record in index.records for file in (record.pair.label, *record.pair.extra_labels)}
    large_files = sorted(file for file in files if file.crc is None and file.size > MAX_COMPLETE_IMAGE_BYTES)
    chunk_stride = ceil(sum(file.size for file in large_files if file in images) / MAX_CHECKSUM_BYTES)
    checksums = list(thread_map(lambda file: file.compute_checksum(chunk_stride if file in images else 1), large_files))
    records = [(record.name, record.checksum, _format_transform(record)) for record in index.records]
    georeferenced_images = {record.pair.image for record in index.records if record.grid}
    shapefiles = {file for file in files if file.suffix == ".shp"}
    sidecars = [_compute_sidecar_checksums(file) for file in sorted(georeferenced_images | shapefiles)]
    return compute_digest(records, checksums, sidecars, _list_selection_keys(index))


def _format_transform(record: SampleRecord) -> str:
    return " ".join(f"{value:.{TRANSFORM_DIGITS}g}" for value in record.grid.transform[:6]) if record.grid else ""


def _compute_sidecar_checksums(file: FileInfo) -> list[int]:
    sidecars = [find_sidecar(file.path, suffix) for suffix in (".prj", ".dbf")]
    return [zlib.crc32(sidecar.read_bytes()) for sidecar in sidecars if sidecar]


def compute_comparison_digest(index: DatasetIndex) -> str:
    """Return the MLflow tag `roadseg.data`, by which `compare` groups runs. It covers the label encoding too."""
    keys = []
    if any(record.pair.has_vector_label for record in index.records):
        keys.append(f"vector, lines drawn {index.read_options.road_width_m or VERSION_1_ROAD_WIDTH_M:g} m wide")
    if index.encoding:
        keys.append(_format_encoding_key(index.encoding))
    return compute_digest(compute_version_1_digest(index), "; ".join(keys + _list_selection_keys(index)))


def _list_selection_keys(index: DatasetIndex) -> list[str]:
    """Return a frozen key for each way in which the labels are read differently than in version 1."""
    options, reader, encoding = index.read_options, index.label_reader, index.encoding
    assert reader
    vectors = reader.vectors
    values = {
        "layer": options.layer,
        "where": options.where,
        "ignore_value": options.ignore_value and sorted(map(str, list_choices(options.ignore_value))),
        "aoi": reader.aoi_file and reader.aoi_file.compute_checksum(),
        "inferred_area": vectors and bool(vectors.areas or vectors.outside_pairs),
        "dropped_features": vectors and any(labels.selection.dropped_counts for labels in vectors.files.values()),
        "feature_widths": vectors and vectors.has_widths and not options.road_width_m,
        "classes": reader.road_classes and (sorted(reader.road_classes), options.road_width_m),
        "inverted": encoding and encoding.is_inverted,
    }
    return [f"{name}={value}" for name, value in values.items() if value]


def _format_encoding_key(encoding: LabelEncoding) -> str:
    """Return the text that version 1 hashed. It is frozen, and shares no code with the messages that users read."""
    road = " and ".join(_format_value_keys(encoding.road_values))
    if encoding.threshold is not None:
        kind = "JPEG" if encoding.kind == "jpeg" else "soft"
        return f"{kind} values up to {encoding.peak:g}, road from {encoding.threshold:g}"
    if encoding.kind == "classes":
        values = _format_value_keys(encoding.observed_values)
        omitted_count = len(values) - VERSION_1_MAX_LISTED_VALUES
        suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
        return f"{road} is road, of {', '.join(values[:VERSION_1_MAX_LISTED_VALUES])}{suffix}"
    key = f"two values, {road} is road" if road else "all background"
    if encoding.ignored_values:
        key += f", {' and '.join(_format_value_keys(encoding.ignored_values))} is no-data"
    return key


def _format_value_keys(values: Iterable[float]) -> list[str]:
    return [f"#{int(value) - COLOR_OFFSET:06x}" if value >= COLOR_OFFSET else f"{value:g}" for value in values]
