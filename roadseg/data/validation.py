"""Scanning a data set: checking its files, and making the decisions that hold for all of it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import numpy as np

from roadseg.data.headers import (
    compare_headers,
    compute_label_checksum,
    compute_pixel_digest,
    is_truncated,
    read_record,
)
from roadseg.data.index import DatasetIndex, ReadOptions, Region, SampleRecord
from roadseg.data.labels.class_tables import read_class_names
from roadseg.data.labels.encoding import LabelEncoding, LabelHistogram
from roadseg.data.labels.inference import infer_label_encoding
from roadseg.data.labels.rasters import RasterLabel
from roadseg.data.labels.reader import LabelReader, find_aoi_file
from roadseg.data.leaks.descriptors import cache_decoded_image
from roadseg.data.pairing.discovery import pair_files
from roadseg.errors import RoadsegError, format_truncated_list
from roadseg.files import FileInfo, list_files
from roadseg.geo.rasters import subdivide_window
from roadseg.geo.stretch import compute_stretch, split_by_value_range
from roadseg.parallel import map_collecting_errors

STRETCH_SAMPLE_COUNT = 2**21  # pixels of the whole data set
MIN_REGION_SAMPLE_COUNT = 64
DIGEST_WINDOW_SIZE_PX = (8192, 512)


@dataclass
class RegionStatistics:
    """The results of decoding one region.

    Attributes:
        image_name: The name of the region's image.
        pixel_count: The number of pixels.
        valid_count: The number of pixels that have imagery and lie in the labeled area.
        samples: An (N, 3) sample of the valid pixels, in the file's own values.
        histograms: The values of the label rasters.
        shape_road_count: The number of road pixels of a vector label or an annotation.
        layer_count: The number of label rasters that each cover the whole region.
    """

    image_name: str
    pixel_count: int
    valid_count: int
    samples: np.ndarray
    histograms: list[LabelHistogram] = field(default_factory=list)
    shape_road_count: int = 0
    layer_count: int = 1

    @property
    def has_foreground(self) -> bool:
        """Whether the label has any non-zero pixel."""
        return bool(self.shape_road_count) or any(any(item.counts) or item.is_alpha_only for item in self.histograms)

    def count_label_pixels(self, encoding: LabelEncoding | None) -> tuple[float, float]:
        """Return the number of road pixels and of labeled pixels. They are estimates for a raster on another grid."""
        if not encoding or not self.histograms:
            return self.shape_road_count, self.valid_count
        road_count, labeled_count = np.sum([encoding.count_pixels(item) for item in self.histograms], axis=0)
        scale = self.valid_count / max(1, sum(sum(item.counts.values()) for item in self.histograms))
        return road_count * scale * self.layer_count, labeled_count * scale


def scan_dataset(root: Path, options: ReadOptions, max_pixels: float = float("inf")) -> DatasetIndex:
    """Discover and check the samples of a data set.

    Args:
        root: A directory or a zip archive.
        options: How the files are read.
        max_pixels: The number of pixels to decode, in randomly chosen regions. Every file's header is checked.

    Returns:
        The index. Problems with the files are listed in its `errors`; call `raise_for_errors` before reading.

    Raises:
        DataError: `root` cannot be listed, or the area of interest does not exist.
    """
    files = list_files(root)
    aoi_file = find_aoi_file(options.aoi, files)
    pairing = pair_files(files, options.images, options.labels, layer=options.layer, aoi_file=aoi_file)
    index = DatasetIndex(options, [], notes=pairing.notes, errors=pairing.errors)
    read_pair = partial(read_record, options=options, get_label_checksum=cache(compute_label_checksum))
    index.records = map_collecting_errors(read_pair, pairing.pairs, index.errors)
    _load_labels(index, aoi_file)
    if not index.records:
        return index
    compare_headers(index)
    _find_duplicates(index)
    statistics = _decode_regions(index, max_pixels)
    if statistics:
        _summarize_imagery(index, statistics)
        _summarize_labels(index, statistics, files)
    index.errors = sorted(set(index.errors))
    return index


def _find_duplicates(index: DatasetIndex) -> None:
    """Complete `content` for the images that share their first rows, and drop repeated images that are all nodata."""
    empty_records: set[SampleRecord] = set()

    def complete_content(copies: list[SampleRecord]) -> None:
        with index.open(copies[0]) as scene:
            windows = subdivide_window(scene.window, *DIGEST_WINDOW_SIZE_PX)
            content = compute_pixel_digest(scene, windows)
            if not any(scene.read_raw(window)[1].any() for window in windows):
                empty_records.update(copies)
        for record in copies:
            record.content = content

    counts = Counter(record.content for record in index.records)
    identical_files = defaultdict(list)
    for record in index.records:
        if counts[record.content] > 1:
            identical_files[record.content, record.pair.image.compute_checksum()].append(record)
    map_collecting_errors(complete_content, list(identical_files.values()), index.errors)

    if 0 < len(empty_records) < len(index.records):  # as duplicates of each other, they could fill a whole fold
        names = format_truncated_list(sorted(record.name for record in empty_records))
        index.notes.append(f"skipped {len(empty_records)} images that are all nodata: {names}")
        index.records = [record for record in index.records if record not in empty_records]
    index.summary["duplicates"] = _format_duplicates(index.records)


def _format_duplicates(records: list[SampleRecord]) -> str:
    names_by_content = defaultdict(list)
    for record in records:
        names_by_content[record.content].append(record.name)
    examples = [" = ".join(names[:3]) for names in names_by_content.values() if len(names) > 1]
    if not examples:
        return "none"
    return f"{len(records) - len(names_by_content)} ({format_truncated_list(examples, 3)})"


def _load_labels(index: DatasetIndex, aoi_file: FileInfo | None) -> None:
    """Create the label reader, limit each record to its labeled area, and drop the records that have none."""
    try:
        reader = index.label_reader = LabelReader(index.records, index.read_options, aoi_file)
    except RoadsegError as error:
        index.errors.append(str(error))
        return
    index.notes += reader.notes
    for record in index.records:
        area = reader.clip_area(record)
        if area is not None:
            record.labeled_area = area if record.labeled_area is None else area.intersection(record.labeled_area)
    labeled = [
        record
        for record in index.records
        if record.labeled_area is None or not record.labeled_area.buffer(-0.5).is_empty
    ]
    if index.records and not labeled:
        index.errors.append(f"the labels, such as {index.records[0].pair.label.path}, cover no imagery of interest")
    index.records = labeled


def _decode_regions(index: DatasetIndex, max_pixels: float) -> list[RegionStatistics]:
    """Decode random regions up to `max_pixels`, and every file that appears to be truncated."""
    regions = [region for record in index.records for region in record.labeled_region.subdivide()]
    regions = [regions[i] for i in np.random.default_rng(0).permutation(len(regions))]
    cumulative_pixels = np.cumsum([region.pixel_count for region in regions])
    count = int(np.searchsorted(cumulative_pixels, max_pixels)) + 1
    selected, remaining = regions[:count], regions[count:]
    for region in remaining:
        if is_truncated(region.record.pair.image) or is_truncated(region.record.pair.label):
            selected.append(region)

    sample_count = max(MIN_REGION_SAMPLE_COUNT, STRETCH_SAMPLE_COUNT // len(selected))
    decode = partial(_decode_region, index, sample_count=sample_count)
    statistics = map_collecting_errors(decode, selected, index.errors)
    if not any(item.has_foreground for item in statistics):  # roads may be rare
        decode = partial(_decode_region, index, sample_count=MIN_REGION_SAMPLE_COUNT)
        statistics += map_collecting_errors(decode, remaining, index.errors)
    elif len(selected) < len(regions):
        index.notes.append(f"{len(selected)} of {len(regions)} regions were checked; `roadseg check` decodes all")
    return statistics


def _decode_region(index: DatasetIndex, region: Region, sample_count: int) -> RegionStatistics:
    with index.open(region.record) as scene:
        pixels, valid = scene.read_raw(region.window)
        if region.window == scene.window and scene.dtype == "uint8":
            cache_decoded_image(region.record, pixels, scene.raster.transform)
    offsets = np.linspace(0, region.pixel_count - 1, min(sample_count, region.pixel_count), dtype=int)
    rows, columns = np.divmod(offsets, valid.shape[1])
    samples = pixels[rows, columns][valid[rows, columns]]
    statistics = RegionStatistics(region.record.name, region.pixel_count, int(np.count_nonzero(valid)), samples)
    if index.label_reader:
        _decode_label(index.label_reader, region, valid, statistics)
    return statistics


def _decode_label(reader: LabelReader, region: Region, valid: np.ndarray, statistics: RegionStatistics) -> None:
    record = region.record
    if not record.pair.raster_labels:
        road, valid = reader.read(record, region.window, valid, None)
        statistics.shape_road_count = int(np.count_nonzero(road))
        statistics.valid_count = int(np.count_nonzero(valid))
        return
    valid = reader.limit_to_area(record, region.window, valid)
    statistics.valid_count = min(int(np.count_nonzero(valid)), region.labeled_pixel_count)
    statistics.layer_count = 1 if record.pair.is_area_label else len(record.pair.raster_labels)
    for file in record.pair.raster_labels:
        with record.pair.open_raster(file) as raster:
            statistics.histograms += RasterLabel(raster, record).compute_histograms(region.window, valid)


def _summarize_imagery(index: DatasetIndex, statistics: list[RegionStatistics]) -> None:
    if index.records[0].dtype != "uint8":
        index.stretch = compute_stretch(np.concatenate([item.samples for item in statistics]))
        index.summary["stretch"] = ", ".join(f"{low:g} to {high:g}" for low, high in index.stretch)
        _check_value_ranges(index, statistics)


def _check_value_ranges(index: DatasetIndex, statistics: list[RegionStatistics]) -> None:
    samples_by_name = defaultdict(list)
    for item in statistics:
        samples_by_name[item.image_name].append(item.samples)
    groups = split_by_value_range({name: np.concatenate(samples) for name, samples in samples_by_name.items()})
    if groups:
        listing = "; ".join(f"up to {max(peaks.values()):g}: {format_truncated_list(list(peaks))}" for peaks in groups)
        index.errors.append(f"the images mix value ranges ({listing}); rescale them to one with gdal_translate -scale")


def _summarize_labels(index: DatasetIndex, statistics: list[RegionStatistics], files: list[FileInfo]) -> None:
    reader, options = index.label_reader, index.read_options
    if not reader:
        return
    descriptions = reader.describe_shapes()
    histograms = [histogram for item in statistics for histogram in item.histograms]
    if histograms:
        try:
            index.encoding = infer_label_encoding(
                histograms, options.road_value, options.label_threshold, options.ignore_value, read_class_names(files)
            )
        except RoadsegError as error:
            index.errors.append(str(error))
            return
        descriptions.append(index.encoding.description)
        is_sample = len({item.image_name for item in statistics}) < len(index.records)
        if is_sample and options.road_value is None and index.encoding.kind != "classes":
            index.sampled_histograms = histograms
    road_count, labeled_count = np.sum([item.count_label_pixels(index.encoding) for item in statistics], axis=0)
    road_fraction = road_count / max(labeled_count, 1)
    index.summary["nodata"] = f"{max(0, 1 - labeled_count / sum(item.pixel_count for item in statistics)):.1%}"
    index.summary["labels"] = "; ".join(descriptions)
    index.summary["road"] = f"{road_fraction:.1%}"
    if index.errors:
        return
    example = index.records[0].pair.label.path
    if not road_count:
        index.errors.append(f"no label holds any road over imagery ({index.summary['labels']}); inspect {example}")
    elif road_count >= labeled_count:
        index.errors.append(f"every pixel is labeled as road ({index.summary['labels']}); inspect {example}")
