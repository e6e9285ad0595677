"""The public `evaluate` function."""

import filecmp
import json
import logging
import math
from pathlib import Path

from roadseg import atomic
from roadseg.data.index import open_vector_labels
from roadseg.data.labels.class_tables import read_class_names
from roadseg.data.labels.reader import LabelOptions, find_aoi_file
from roadseg.data.labels.values import ValueChoice
from roadseg.data.masks import MaskInput, infer_mask_encodings, open_mask_path
from roadseg.errors import ConfigError, DataError, OutputError, format_truncated_list
from roadseg.evaluation.apls import SNAP_DISTANCE_M
from roadseg.evaluation.comparison import Comparison, EvaluationOptions, PairResult
from roadseg.evaluation.matching import EvaluationPair, is_collection, is_vector, match_predictions
from roadseg.evaluation.metrics import compute_intervals, compute_metrics, sum_counts
from roadseg.evaluation.report import EXAMPLE_COUNT, format_caption, render_report
from roadseg.evaluation.truth import load_truth, map_reporting_errors
from roadseg.files import FileInfo, list_files
from roadseg.geo.grid import validate_pixel_size
from roadseg.geo.vector_formats import ROAD_WIDTH_M
from roadseg.tables import format_csv

logger = logging.getLogger(__name__)

OUTPUT_NAMES = ("metrics.json", "images.csv", "report.html")
MISSING_COUNT_NOTES = {
    "apls_images": "apls is omitted: it needs a scale in meters, from georeferencing or --pixel-size",
    "pixels": "pixel metrics are omitted: they need a mask on one side",
}


def evaluate(
    predicted: MaskInput,
    truth: MaskInput,
    out: str | Path | None = None,
    *,
    pixel_size_m: float | None = None,
    road_value: ValueChoice = None,
    predicted_road_value: ValueChoice = None,
    ignore_value: ValueChoice = None,
    road_width_m: float | None = None,
    aoi: str | Path | None = None,
    layer: str | None = None,
    where: str | None = None,
    snap_distance_m: float = SNAP_DISTANCE_M,
    overwrite: bool = False,
) -> dict[str, float]:
    """Score predictions against the ground truth.

    Args:
        predicted: A mask, a probability raster, a vector file, a directory of them, or a 2-D array.
        truth: The same, or a whole data set, or one vector file for all the predictions.
        out: A directory for metrics.json, images.csv and report.html.
        pixel_size_m: The pixel size of masks without georeferencing, which APLS needs.
        road_value: The class or color of road, or a list of them. An ordinary binary mask on one side ignores it.
        predicted_road_value: The same for the predictions, if it differs from that of the truth.
        ignore_value: The class or color of the unlabeled pixels of the truth, or a list of them.
        road_width_m: The width of vector lines. By default it follows from their OpenStreetMap attributes, or is 4.
        aoi: A vector file of the polygons to score, or "all". By default, the area that vector truth covers.
        layer: The layer of vector truth that holds the roads.
        where: An SQL condition that selects the road features of vector truth.
        snap_distance_m: The tolerance of APLS: the maximum distance from a control point to the other graph.
        overwrite: Whether to replace the results of an earlier evaluation in `out`.

    Returns:
        Every metric that the inputs allow, by name.

    Raises:
        ConfigError: An argument is invalid.
        DataError: A file is unreadable or ambiguous, or the predictions do not match the truth.
        OutputError: `out` contains results that must not be replaced.
    """
    validate_pixel_size(pixel_size_m)
    if road_width_m is not None and not 0 < road_width_m < math.inf:
        raise ConfigError(f"road_width_m must be a positive width in meters, such as 4; got {road_width_m}")
    if not 0 < snap_distance_m < math.inf:
        raise ConfigError(f"snap_distance_m must be a positive distance in meters, such as 4; got {snap_distance_m}")
    is_road_value_shared = predicted_road_value is None
    if out is not None:
        _validate_output_directory(Path(out), overwrite)
    open_vector_labels.cache_clear()
    with open_mask_path(predicted) as predicted_path, open_mask_path(truth) as truth_path:
        label_options = LabelOptions(
            road_value=road_value,
            ignore_value=ignore_value,
            road_width_m=road_width_m,
            aoi=str(aoi) if aoi else None,
            layer=layer,
            where=where,
        )
        truth_files = list_files(Path(truth_path)) if is_collection(truth_path) else []
        aoi_file = find_aoi_file(label_options.aoi, truth_files)
        pairs, notes = match_predictions(predicted_path, truth_path, layer, aoi_file)
        truth_samples, label_reader = load_truth(pairs, label_options, aoi_file, pixel_size_m)
        pairs = list(truth_samples)
        notes += label_reader.notes
        true_masks = list(dict.fromkeys(file.path for pair in pairs for file in pair.labels.raster_labels))
        predicted_masks = [pair.predicted.path for pair in pairs if not is_vector(pair.predicted)]
        truth_encodings = infer_mask_encodings(
            true_masks,
            road_value,
            is_truth=True,
            allow_binary=is_road_value_shared,
            ignore_value=ignore_value,
            class_names=read_class_names(truth_files),
        )
        predicted_encodings = infer_mask_encodings(
            predicted_masks,
            road_value if is_road_value_shared else predicted_road_value,
            is_truth=all(_have_same_content(pair.predicted, pair.truth) for pair in pairs),
            allow_binary=is_road_value_shared,
        )
        options = EvaluationOptions(predicted_encodings, truth_encodings, truth_samples, label_reader, snap_distance_m)
        results = _score_pairs(pairs, options)
        notes += _list_notes(pairs, results)
        totals = sum_counts([result.counts for result in results])
        _validate_totals(totals, notes, truth_path, road_value)
        metrics = compute_metrics(totals)

        details = _describe_inputs(pairs, results, options)
        if notes:
            details["Notes"] = "; ".join(notes)
        for name, text in details.items():
            logger.info("%s: %s", name, text)
        if out is not None:
            details = {"Predicted": predicted_path, "Truth": truth_path} | details
            _write_outputs(Path(out), pairs, options, results, metrics, details)
    return metrics


def _validate_output_directory(directory: Path, overwrite: bool) -> None:
    if (directory / "run.json").exists():
        raise OutputError(f"{directory} contains the earlier results of a training run; choose another -o")
    if not overwrite and any((directory / name).exists() for name in OUTPUT_NAMES):
        raise OutputError(f"{directory} contains earlier results; choose another -o, or add --overwrite")


def _have_same_content(first: FileInfo, second: FileInfo) -> bool:
    """Return whether two files on disk are copies. A copy of soft labels must be thresholded like the original."""
    if first.size != second.size or not Path(first.path).is_file() or not Path(second.path).is_file():
        return first.path == second.path
    return filecmp.cmp(first.path, second.path, shallow=False)


def _score_pairs(pairs: list[EvaluationPair], options: EvaluationOptions) -> list[PairResult]:
    """Score every pair, or raise one error that lists the errors of all of them."""

    def score_pair(pair: EvaluationPair) -> PairResult:
        with Comparison(pair, options) as comparison:
            return comparison.compute_counts()

    return map_reporting_errors(score_pair, pairs)


def _validate_totals(totals: dict[str, float], notes: list[str], truth_path: str, road_value: ValueChoice) -> None:
    """Refuse the totals that would give a perfect score for comparing nothing."""
    if not totals:
        raise DataError(f"no metric applies to every pair ({'; '.join(notes)})")
    if totals.get("pixels") == 0:
        raise DataError(f"every pixel is nodata, so there is nothing to score; check the nodata of {truth_path}")
    if road_value is not None and totals.get("true") == totals.get("predicted") == 0:
        raise DataError(f"neither the truth nor the predictions contain road_value={road_value}; check the class")


def _list_notes(pairs: list[EvaluationPair], results: list[PairResult]) -> list[str]:
    notes = []
    for key, note in MISSING_COUNT_NOTES.items():
        names = [pair.name for pair, result in zip(pairs, results, strict=True) if key not in result.counts]
        if len(names) == len(pairs):
            notes.append(note)
        elif names:
            notes.append(f"{note} (see {format_truncated_list(names)})")
    stale_graphs = [
        pair.predicted_graph.name
        for pair, result in zip(pairs, results, strict=True)
        if pair.predicted_graph and result.is_graph_stale
    ]
    if stale_graphs:
        notes.append(f"ignored as the road graphs of other masks: {format_truncated_list(stale_graphs)}")
    return notes


def _describe_inputs(
    pairs: list[EvaluationPair], results: list[PairResult], options: EvaluationOptions
) -> dict[str, str]:
    details = {"Images": str(len(pairs))}
    for name, encodings in (("Predicted masks", options.predicted_encodings), ("True masks", options.truth_encodings)):
        if encodings:
            details[name] = "; ".join(dict.fromkeys(encoding.description for encoding in encodings.values()))
    if descriptions := options.label_reader.describe_shapes():
        details["True shapes"] = "; ".join(descriptions)
    if any(is_vector(pair.predicted) and not pair.labels.has_vector_label for pair in pairs):
        details["Predicted lines"] = f"rasterized {options.label_reader.options.road_width_m or ROAD_WIDTH_M:g} m wide"
    graphs = [
        pair.predicted_graph.name
        for pair, result in zip(pairs, results, strict=True)
        if pair.predicted_graph and "apls_images" in result.counts and not result.is_graph_stale
    ]
    if graphs:
        details["APLS"] = f"from the road graphs next to the predicted masks ({format_truncated_list(graphs, 2)})"
    if options.snap_distance_m != SNAP_DISTANCE_M:
        details["APLS snap distance"] = f"{options.snap_distance_m:g} m, instead of SpaceNet's {SNAP_DISTANCE_M:g} m"
    if excluded_count := sum(result.excluded_pixel_count for result in results):
        scored_count = sum(result.counts["pixels"] for result in results)
        details["Nodata"] = (
            f"{excluded_count / (excluded_count + scored_count):.1%} of the pixels, which are not scored"
        )
    return details


def _write_outputs(
    directory: Path,
    pairs: list[EvaluationPair],
    options: EvaluationOptions,
    results: list[PairResult],
    metrics: dict[str, float],
    details: dict[str, str],
) -> None:
    pair_metrics = [compute_metrics(result.counts) for result in results]
    ranks = [(each.get("f1", 0), each.get("apls", 0)) for each in pair_metrics]
    worst_first = sorted(range(len(pairs)), key=ranks.__getitem__)
    examples = []
    for index in worst_first[: 2 * EXAMPLE_COUNT]:
        with Comparison(pairs[index], options) as comparison:
            examples.append(comparison.build_example(results[index].worst_window, format_caption(pair_metrics[index])))

    columns = list(dict.fromkeys(key for each in pair_metrics for key in each))
    rows = [[pairs[index].name, *map(pair_metrics[index].get, columns)] for index in worst_first]
    intervals = compute_intervals([result.counts for result in results])
    report = render_report("Evaluation", None, metrics, intervals, details, None, {"Worst images": examples})
    atomic.write_file(directory / "images.csv", format_csv([["image", *columns], *rows]))
    atomic.write_file(directory / "report.html", report)
    atomic.write_file(directory / "metrics.json", json.dumps(metrics, indent=2) + "\n")
