"""Loading and checking the vector labels of a set of images, for every command that reads them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import shapely

from roadseg.data.labels.coverage import MIN_SUSPICIOUS_FRACTION, ValidityReader, infer_coverage
from roadseg.data.pairs import Pair, Sample
from roadseg.errors import DataError, format_truncated_list
from roadseg.files import FileInfo
from roadseg.geo.selection import (
    WHERE_HINT,
    Selection,
    require_known_attributes,
    require_road_layer_name,
    require_single_class,
)
from roadseg.geo.vector import Area, VectorLabels
from roadseg.geo.vector_formats import ROAD_WIDTH_M
from roadseg.geo.vector_polygons import (
    count_building_shapes,
    require_few_building_shapes,
    require_narrow_polygons,
    require_road_shapes_among_lines,
)

NEARBY_LINE_MARGIN_M = 200  # a polygon may touch its line outside the image
MAX_LISTED_CLASSES = 30


@dataclass
class VectorLabelSet:
    """The vector labels of a set of images.

    Attributes:
        files: The roads of each file.
        areas: The labeled area of each file that is known to cover only part of its imagery.
        outside_pairs: The pairs whose image lies outside the extent of its labels.
        notes: Messages about the features that were kept, dropped or repaired.
    """

    files: dict[FileInfo, VectorLabels] = field(default_factory=dict)
    areas: dict[FileInfo, Area] = field(default_factory=dict)
    outside_pairs: set[Pair] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    @property
    def has_widths(self) -> bool:
        """Whether any road has a width from its OpenStreetMap attributes."""
        return any(labels.has_widths for labels in self.files.values())

    def infer_coverage(self, samples: Sequence[Sample], read_validity: ValidityReader) -> None:
        """Set `areas` and `outside_pairs`.

        Raises:
            DataError: Much of the imagery may be unlabeled, but that is uncertain.
        """
        suspicious_areas_m2 = {}
        for file, members in _group_by_label(samples).items():
            coverage = infer_coverage(self.files[file], members, read_validity, len(self.files) > 1)
            self.outside_pairs |= coverage.outside_pairs
            suspicious_areas_m2[file] = coverage.suspicious_area_m2
            if coverage.area:
                self.areas[file] = coverage.area
        total_area_m2 = sum(
            item.window.width * item.window.height * np.prod(item.grid.pixel_size_m)
            for item in samples
            if item.grid and item.pair not in self.outside_pairs
        )
        fraction = sum(suspicious_areas_m2.values()) / max(total_area_m2, 1)
        if fraction >= MIN_SUSPICIOUS_FRACTION:
            worst = max(suspicious_areas_m2, key=suspicious_areas_m2.__getitem__)
            raise DataError(
                f"{fraction:.0%} of the imagery lies beyond the labels (see {worst.path}), and may be unlabeled; "
                "give the labeled polygons with data.aoi=FILE, or set data.aoi=all if that imagery has no roads "
                "(--aoi in evaluate)"
            )


def _group_by_label(samples: Sequence[Sample]) -> dict[FileInfo, list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.pair.label].append(sample)
    return groups


def load_vector_labels(samples: Sequence[Sample], layer: str | None, where: str | None) -> VectorLabelSet:
    """Read the vector files of `samples`, as far as they are near the images.

    Args:
        samples: Samples with a vector label. The whole file is read for those without a grid.
        layer: The layer to read.
        where: An SQL condition that selects the features.

    Returns:
        The labels. Their coverage is not inferred yet.

    Raises:
        ConfigError: `where` is malformed.
        DataError: Files are corrupt or overlap no image, or hold features that may not be roads.
    """
    result = VectorLabelSet()
    errors = []
    defect_counts: Counter[str] = Counter()
    for file, members in _group_by_label(samples).items():
        try:
            labels = VectorLabels(file, layer, where, [item.grid for item in members if item.grid])
            if not layer and not where:
                require_road_layer_name(labels.selection, file.path, [item.pair.image.name for item in members])
            _require_overlap(labels, members)
        except DataError as error:
            errors.append(str(error))
            continue
        result.files[file] = labels
        defect_counts.update(labels.defect_counts)
    if errors:
        raise DataError("\n  ".join(errors))
    selections = [labels.selection for labels in result.files.values()]
    require_known_attributes(selections)
    require_single_class(selections, samples[0].pair.label.path)
    if not where:
        _require_road_shaped_polygons(result, samples)
    elif not any(len(labels.geometries) for labels in result.files.values()):
        raise DataError(
            f"no feature of {samples[0].pair.label.path} near the imagery matches {where!r}; correct {WHERE_HINT}"
        )
    result.notes = _summarize_classes(selections) + [
        f"{count} {defect}" for defect, count in defect_counts.items() if count
    ]
    return result


def _summarize_classes(selections: list[Selection]) -> list[str]:
    kept: Counter[str] = Counter()
    dropped: Counter[str] = Counter()
    for selection in selections:
        kept.update(selection.kept_counts)
        dropped.update(selection.dropped_counts)
    notes = []
    for verb, counts in (("kept", kept), ("dropped", dropped)):
        items = [f"{name} {count}" for name, count in counts.most_common()]
        if items:
            notes.append(f"{verb} features: {format_truncated_list(items, MAX_LISTED_CLASSES)}")
    return notes


def _require_overlap(labels: VectorLabels, samples: Sequence[Sample]) -> None:
    if labels.is_empty_file:
        return
    if not any(
        not item.grid or len(labels.all_features.query(item.grid, item.window, ROAD_WIDTH_M)) for item in samples
    ):
        names = format_truncated_list([item.pair.image.name for item in samples], 3)
        raise DataError(f"{labels.path} overlaps no image ({names}); check its CRS and axis order")


def _require_road_shaped_polygons(label_set: VectorLabelSet, samples: Sequence[Sample]) -> None:
    """Raise DataError if polygons have the shape of something other than a road, such as a building or a boundary."""
    polygon_count = building_count = 0
    path = ""
    for sample in samples:
        labels = label_set.files[sample.pair.label]
        if not sample.grid or not labels.has_polygons or labels.selection.kept_counts:
            continue
        geometries = labels.query(sample.grid, sample.window)
        polygons = geometries[shapely.get_dimensions(geometries) == 2]
        require_narrow_polygons(polygons, labels.path)
        if len(unclassified := labels.unclassified_polygons.query(sample.grid, sample.window)):
            nearby = labels.query(sample.grid, sample.window, NEARBY_LINE_MARGIN_M)
            require_road_shapes_among_lines(unclassified, nearby[shapely.get_dimensions(nearby) == 1], labels.path)
        count = count_building_shapes(polygons, geometries, max(sample.grid.pixel_size_m))
        polygon_count += len(polygons)
        building_count += count
        path = labels.path if count else path
    require_few_building_shapes(building_count, polygon_count, path)
