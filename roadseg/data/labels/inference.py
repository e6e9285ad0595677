"""Inferring, once for a whole set of label rasters, which of their values are road."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from roadseg.data.labels.encoding import LABEL_THRESHOLD, MAX_LISTED_VALUES, LabelEncoding, LabelHistogram
from roadseg.data.labels.shapes import (
    find_most_elongated_value,
    format_road_value_hint,
    require_background_majority,
    require_road_shaped_nodata,
)
from roadseg.data.labels.values import (
    COLOR_OFFSET,
    MIN_OPAQUE_ALPHA,
    ValueChoice,
    format_value,
    get_brightness,
    list_choices,
    parse_value,
    unpack_color,
)
from roadseg.errors import ConfigError, DataError, format_truncated_list
from roadseg.geo.class_names import is_road_name

CONVENTIONAL_IGNORE_VALUE = 255
# Limits that distinguish soft edges from classes.
MAX_CLASS_INDEX = 32  # soft labels peak at 1, or above this
MIN_SOFT_LEVEL_COUNT = 4
MIN_PLATEAU_PIXELS = 20  # a plateau is a value that fills areas, as a class does and a soft edge does not
MIN_PLATEAU_FRACTION = 0.001  # of the non-zero pixels
MIN_INTERIOR_FRACTION = 0.4  # of a plateau's pixels
MAX_NOISE_BRIGHTNESS = 0.1  # as a fraction of the peak
MIN_ROAD_BRIGHTNESS = 0.75  # as a fraction of the peak
MIN_BINARY_MASK_PIXELS = 50  # of each of the two values

ClassNames = Mapping[float, str]  # by class index or color


def infer_label_encoding(
    histograms: Sequence[LabelHistogram],
    road_value: ValueChoice = None,
    label_threshold: float = LABEL_THRESHOLD,
    ignore_value: ValueChoice = None,
    class_names: ClassNames | None = None,
) -> LabelEncoding:
    """Infer which values of a set of label rasters are road.

    Args:
        histograms: The values of the rasters.
        road_value: The values, palette indices, colors or class names that are road.
        label_threshold: The lowest road value of soft labels, on a scale of 0 to 255.
        ignore_value: The same as `road_value`, for the unlabeled pixels.
        class_names: The data set's class table. Without `road_value`, its road classes are chosen.

    Returns:
        One encoding for all of the rasters.

    Raises:
        ConfigError: `road_value` or `ignore_value` is malformed, or selects a class of JPEG labels.
        DataError: Without `road_value`, the labels have several classes, appear to be inverted, or are ambiguous.
    """
    uses_alpha = _uses_alpha(histograms)
    values = _LabelValues([(item.alpha or item) if uses_alpha else item for item in histograms], class_names or {})
    road_values = values.resolve(road_value)
    ignore_values = values.resolve(ignore_value)
    if set(road_values) & set(ignore_values):
        raise ConfigError(f"road_value and ignore_value must differ; got {road_value} and {ignore_value}")
    values.ignore(ignore_values)
    if road_values:
        return replace(values.encode_choice(road_values), uses_alpha=uses_alpha)
    named_values = values.find_named_road_values()
    if named_values:
        return replace(values.encode_classes(named_values), uses_alpha=uses_alpha)

    if len(values.foreground) <= 1:
        ignored = tuple(sorted(values.ignored - set(values.foreground)))
        encoding = LabelEncoding("binary", tuple(values.foreground), ignored, tuple(sorted(values.counts)))
    elif classes := values.find_classes():
        raise DataError(values.format_class_error(classes, uses_alpha))
    else:
        encoding = values.encode_soft(label_threshold)
    encoding = replace(encoding, uses_alpha=uses_alpha)
    if encoding.road_values:
        require_road_shaped_nodata(values.histograms, encoding)
    require_background_majority(histograms, encoding)
    return encoding


def _uses_alpha(histograms: Sequence[LabelHistogram]) -> bool:
    """Return whether the roads are in the opacity, as in a layer that was painted on a transparent canvas."""
    for histogram in histograms:
        is_translucent = histogram.alpha and max(histogram.alpha.counts, default=0) < MIN_OPAQUE_ALPHA
        if is_translucent and histogram.has_several_colors:
            raise DataError(f"{histogram.name} has several translucent colors; save it opaque, on a black background")
    return any(item.is_alpha_only for item in histograms) and not any(item.has_several_colors for item in histograms)


class _LabelValues:
    """The values of all rasters of a set, divided into background (0), foreground and ignored values."""

    def __init__(self, histograms: list[LabelHistogram], class_names: ClassNames) -> None:
        self.histograms = histograms
        self.is_lossy = any(histogram.is_lossy for histogram in histograms)
        self.counts: Counter[float] = Counter()
        for histogram in histograms:
            self.counts.update(histogram.counts)
        self.class_names = class_names
        self.ignored: set[float] = set()
        self.foreground: list[float] = []

    def resolve(self, choice: ValueChoice) -> tuple[float, ...]:
        """Convert a user's numbers, colors and class names to the values that the rasters are read as."""
        values = []
        for item in list_choices(choice):
            named = [value for value, name in self.class_names.items() if name.lower() == str(item).lower()]
            values += self._select_observed(named) if named else [self._resolve_alias(parse_value(item))]
        return tuple(values)

    def _select_observed(self, values: list[float]) -> list[float]:
        """Resolve `values` from a class table, which may give both an index and a color for a class."""
        resolved = list(dict.fromkeys(map(self._resolve_alias, values)))
        return [value for value in resolved if value in self.counts] or resolved[:1]

    def _resolve_alias(self, value: float) -> float:
        if value in self.counts:
            return value
        targets = {item.aliases[value]: item.name for item in self.histograms if value in item.aliases}
        if len(targets) > 1:
            raise DataError(
                f"the palettes of {format_truncated_list(list(targets.values()))} differ at {format_value(value)}; "
                "list the road's colors in road_value, or save the masks with one palette"
            )
        return next(iter(targets), value)

    def ignore(self, ignore_values: tuple[float, ...]) -> None:
        """Set `ignored` and `foreground`, from `ignore_values` and the rasters' nodata values."""
        declared = {histogram.nodata for histogram in self.histograms} - {0}
        nodata_values = {value for value in self.counts if value < 0 or value in declared} - set(ignore_values)
        if len(self.counts) > MAX_CLASS_INDEX and 254 in self.counts:
            nodata_values.discard(255)  # it is the top of a soft ramp
        data_values = set(self.counts) - nodata_values - set(ignore_values)
        # Roads that were burned into an empty raster have nodata for their background.
        is_nodata_background = len(data_values) == 1 and 0 not in self.counts
        self.ignored = set(ignore_values) | (set() if is_nodata_background else nodata_values)
        # A nodata tag on the only non-zero value may only hide that color in a GIS.
        self.foreground = sorted(data_values - {0}) or sorted(value for value in nodata_values if value > 0)

    def find_named_road_values(self) -> tuple[float, ...]:
        """Return the road classes of the class table, if the table describes these rasters and makes a difference."""
        described = set(map(self._resolve_alias, self.class_names))
        road_values = self._select_observed([value for value, name in self.class_names.items() if is_road_name(name)])
        if self.is_lossy or road_values == self.foreground or not described.issuperset(self.foreground):
            return ()
        return tuple(road_values)

    def encode_classes(self, road_values: tuple[float, ...]) -> LabelEncoding:
        """Return the encoding in which exactly `road_values` are road."""
        ignored = tuple(sorted(self.ignored - set(road_values)))
        return LabelEncoding("classes", road_values, ignored, tuple(sorted(self.counts)))

    def encode_choice(self, road_values: tuple[float, ...]) -> LabelEncoding:
        """Return the encoding for the user's `road_values`. Of soft or JPEG labels, they choose only the polarity."""
        is_soft = len(self.foreground) > 1 and (self.is_lossy or not self.find_classes())
        if is_soft and road_values == (0,):
            encoding = self.encode_soft(LABEL_THRESHOLD)
            assert encoding.threshold is not None
            return replace(encoding, threshold=encoding.peak - encoding.threshold, is_inverted=True)
        if is_soft and self.is_lossy and road_values == (self._estimate_peak(),):
            return self.encode_soft(LABEL_THRESHOLD)
        if self.is_lossy:
            raise ConfigError("JPEG labels do not keep exact values; omit road_value, or save the labels as PNG")
        return self.encode_classes(road_values)

    def encode_soft(self, label_threshold: float) -> LabelEncoding:
        """Return the encoding that compares the brightness with a threshold."""
        peak = self._estimate_peak()
        full_scale = next((scale for scale in (1, 255) if peak <= scale), 65535)
        threshold = label_threshold / 255 * full_scale
        if label_threshold == LABEL_THRESHOLD and (self.is_lossy or peak < threshold):
            threshold = peak / 2
        ignored = tuple(sorted(self.ignored))
        return LabelEncoding("jpeg" if self.is_lossy else "soft", (), ignored, threshold=threshold, peak=peak)

    def _estimate_peak(self) -> float:
        levels = np.array([get_brightness(value) for value in self.foreground])
        if not self.is_lossy:
            return float(levels.max())
        # JPEG's ringing overshoots the level that was saved, so take the median of the bright pixels.
        weights = np.array([self.counts[value] for value in self.foreground])
        is_bright = levels > levels.max() / 2
        return float(np.quantile(levels[is_bright], 0.5, weights=weights[is_bright], method="inverted_cdf"))

    def find_classes(self) -> list[float]:
        """Return the classes, or nothing if the foreground values are the soft edges of one class."""
        peak = self._estimate_peak()
        interior_counts: Counter[float] = Counter()
        for histogram in self.histograms:
            interior_counts.update(histogram.interior_counts)
        min_pixels = max(
            MIN_PLATEAU_PIXELS, MIN_PLATEAU_FRACTION * sum(self.counts[value] for value in self.foreground)
        )
        plateaus = [
            value
            for value in self.foreground
            if self.counts[value] >= min_pixels and interior_counts[value] >= MIN_INTERIOR_FRACTION * self.counts[value]
        ]
        bright_plateaus = [value for value in plateaus if get_brightness(value) > MAX_NOISE_BRIGHTNESS * peak]
        hues = {tuple(channel > peak / 2 for channel in unpack_color(value)) for value in bright_plateaus}
        # A 0/1 mask among soft masks would be read as empty.
        binary_values = [max(histogram.counts) for histogram in self.histograms if _is_binary_mask(histogram)]
        has_classes = (
            len(self.foreground) < MIN_SOFT_LEVEL_COUNT
            or 1 < peak <= MAX_CLASS_INDEX
            or len(plateaus) > len(self.foreground) / 2
            or len(hues) > 1
            or any(get_brightness(value) < MIN_ROAD_BRIGHTNESS * peak for value in bright_plateaus + binary_values)
        )
        if not has_classes:
            return []
        if len(self.counts) <= MAX_LISTED_VALUES:
            return sorted(self.counts)
        return sorted({0, *plateaus, *binary_values})

    def format_class_error(self, classes: list[float], uses_alpha: bool) -> str:
        """Return the message that lists `classes`, and suggests the one that is shaped most like roads."""
        void_value = self._resolve_alias(CONVENTIONAL_IGNORE_VALUE)
        # With class indices, 255 is by convention not a class. With colors, it is white.
        has_void = void_value in classes and (void_value >= COLOR_OFFSET or _are_indices(set(classes) - {void_value}))
        candidates = [
            value for value in classes if value not in self.ignored and not (has_void and value == void_value)
        ]
        suggestion = find_most_elongated_value(self.histograms, candidates or classes, uses_alpha)
        example = next((item.name for item in self.histograms if suggestion in item.counts), self.histograms[0].name)
        indices = {value: alias for item in self.histograms for alias, value in item.aliases.items() if alias < value}
        names = {self._resolve_alias(value): name for value, name in self.class_names.items()}
        labels = [
            format_value(value)
            + (f" at index {indices[value]:g}" if value in indices else "")
            + (f" '{names[value]}'" if value in names else "")
            for value in classes
        ]
        message = (
            f"the labels hold several classes ({format_truncated_list(labels, MAX_LISTED_VALUES)}; see {example}); "
            f"choose the road, which by its shape may be {format_road_value_hint(indices.get(suggestion, suggestion))}"
        )
        if has_void and void_value not in self.ignored:
            message += (
                f"; if {CONVENTIONAL_IGNORE_VALUE} is unlabeled, set data.ignore_value={CONVENTIONAL_IGNORE_VALUE}"
            )
        return message


def _are_indices(values: set[float]) -> bool:
    return all(value <= MAX_CLASS_INDEX for value in values)


def _is_binary_mask(histogram: LabelHistogram) -> bool:
    counts = histogram.counts.values()
    return not histogram.is_lossy and len(counts) == 2 and min(counts) >= MIN_BINARY_MASK_PIXELS
