"""Pairing predictions with their ground truth, by the rule that pairs images with labels in training."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from roadseg.data.pairing.by_content import pair_annotations
from roadseg.data.pairing.by_name import is_geojson
from roadseg.data.pairing.discovery import is_auxiliary_output, pair_files
from roadseg.data.pairing.naming import compute_path_key
from roadseg.data.pairs import Pair
from roadseg.errors import DataError, format_truncated_list
from roadseg.files import FileInfo, list_files
from roadseg.geo.rasters import RASTER_SUFFIXES
from roadseg.geo.vector_formats import VECTOR_SUFFIXES

PROBABILITY_SUFFIX = "_probability"
MASK_SUFFIX = re.compile(r"_(mask|probability)(?=\.\w+$)")
MAX_LISTED_ERRORS = 10
MAX_CANDIDATE_COUNT = 16  # of one name; more make a match by name alone meaningless


@dataclass(frozen=True)
class EvaluationPair:
    """The files that are scored together.

    Attributes:
        name: The pair's name in the outputs.
        predicted: A mask or a vector file.
        labels: The ground truth, paired with the image or else with the prediction.
        predicted_graph: A vector file next to the predicted mask, for APLS.
        image: The imagery, which supplies nodata, georeferencing and the report's examples.
    """

    name: str
    predicted: FileInfo
    labels: Pair
    predicted_graph: FileInfo | None = None
    image: FileInfo | None = None

    @property
    def truth(self) -> FileInfo:
        """The file of the ground truth, or the first of them."""
        return self.labels.label


@dataclass(frozen=True)
class _Target:
    name_source: FileInfo  # the file whose name the prediction has
    labels: Pair
    image: FileInfo | None = None


class _PredictionIndex:
    """Predictions by name. Tile pyramids repeat names in every directory, so the directories are indexed too."""

    def __init__(self, files: list[FileInfo]) -> None:
        self._by_path = defaultdict(list)
        self._by_name = defaultdict(list)
        for file in files:
            directories, name = _compute_key(file)
            self._by_path[directories, name].append(file)
            self._by_name[name].append(file)

    def find_candidates(self, name_source: FileInfo) -> tuple[list[FileInfo], list[FileInfo]]:
        """Return the masks and the vector files that match `name_source` best."""
        directories, name = _compute_key(name_source)
        files = self._by_path[directories, name] or self._by_name[name]
        stem = Path(name_source.name).stem.lower()
        masks = [file for file in files if not is_vector(file)]
        graphs = [file for file in files if is_vector(file)]
        return _prefer_prefix(masks, stem), _prefer_prefix(graphs, stem)

    def is_ambiguous(self, name_source: FileInfo) -> bool:
        """Return, in constant time, whether `name_source` matches only by name, and many files do."""
        directories, name = _compute_key(name_source)
        return not self._by_path[directories, name] and len(self._by_name[name]) > MAX_CANDIDATE_COUNT


def _compute_key(file: FileInfo) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return compute_path_key(replace(file, name=file.name.replace(PROBABILITY_SUFFIX + file.suffix, file.suffix)))


def _prefer_prefix(files: list[FileInfo], stem: str) -> list[FileInfo]:
    return [file for file in files if Path(file.name).stem.lower().startswith(stem)] or files


def is_vector(file: FileInfo) -> bool:
    """Return whether `file` has the suffix of a vector format."""
    return file.suffix in VECTOR_SUFFIXES


def match_predictions(
    predicted_path: str, truth_path: str, layer: str | None = None, aoi_file: FileInfo | None = None
) -> tuple[list[EvaluationPair], list[str]]:
    """Find the prediction for each ground truth file.

    Args:
        predicted_path: A file, a directory or a zip.
        truth_path: The same, or a whole data set, or one georeferenced file for all the predicted masks.
        layer: The stem of the vector file to choose, where a data set has several for an area.
        aoi_file: The area of interest, which is not ground truth.

    Returns:
        The pairs, and notes on the files that are not scored.

    Raises:
        DataError: A ground truth file has no prediction, or the pairing is ambiguous.
    """
    predictions = _list_inputs(predicted_path)
    truths = _list_inputs(truth_path, keep_json=True)
    is_annotation = truths[0].suffix == ".json" and not is_geojson(truths[0])
    if not is_collection(predicted_path) and not is_collection(truth_path) and not is_annotation:
        return [EvaluationPair(predictions[0].name, predictions[0], Pair(predictions[0], truths[0]))], []
    predictions = _drop_auxiliary_outputs(predictions)
    targets, notes = _list_targets(truths, truth_path, predictions, layer, aoi_file)

    index = _PredictionIndex(predictions)
    pairs = []
    errors = []
    name_sources: dict[FileInfo, FileInfo] = {}
    for target in targets:
        if index.is_ambiguous(target.name_source):
            errors.append(f"{target.labels.label.name} has no prediction in a directory of the same name")
            continue
        masks, graphs = index.find_candidates(target.name_source)
        candidates = masks + graphs
        if not candidates:
            # One vector file may label many images, so its own name would not identify the missing prediction.
            named_file = target.name_source if is_vector(target.labels.label) else target.labels.label
            errors.append(f"{named_file.name} has no prediction")
        elif len(masks) > 1 or len(graphs) > 1:
            names = format_truncated_list([file.name for file in candidates])
            errors.append(f"any of {names} could be the prediction for {target.labels.label.name}")
        elif candidates[0] in name_sources:
            names = f"{name_sources[candidates[0]].name} or for {target.name_source.name}"
            errors.append(f"{candidates[0].name} could be the prediction for {names}")
        else:
            name_sources |= dict.fromkeys(candidates, target.name_source)
            graph = graphs[0] if masks and graphs else None
            labels = replace(target.labels, image=target.image or candidates[0])
            pairs.append(EvaluationPair(target.name_source.name, candidates[0], labels, graph, target.image))
    if errors:
        heading = f"{predicted_path} does not match {truth_path}; each ground truth file needs one prediction:"
        raise DataError(f"{heading}\n  " + format_truncated_list(errors, MAX_LISTED_ERRORS, "\n  "))
    if unmatched := [file.name for file in predictions if file not in name_sources]:
        notes.append(
            f"{len(unmatched)} predictions have no truth, and are not scored: {format_truncated_list(unmatched)}"
        )
    return pairs, notes


def is_collection(path: str) -> bool:
    """Return whether `path` is a directory or a zip archive."""
    return Path(path).is_dir() or path.lower().endswith(".zip")


def _list_inputs(path: str, keep_json: bool = False) -> list[FileInfo]:
    suffixes = RASTER_SUFFIXES | VECTOR_SUFFIXES
    if not is_collection(path):
        size = Path(path).stat().st_size if Path(path).exists() else 1  # an in-memory file has no `stat`
        file = FileInfo(Path(path).name, path, size)
        if file.suffix and file.suffix not in suffixes:
            raise DataError(f"{path} is not in a supported format; expected one of {', '.join(sorted(suffixes))}")
        return [file]
    # In a directory, .json files are usually metadata or annotations.
    files = [
        file for file in list_files(Path(path)) if file.suffix in suffixes and (keep_json or file.suffix != ".json")
    ]
    if not files:
        raise DataError(f"{path} contains no masks and no vector files")
    return files


def _drop_auxiliary_outputs(predictions: list[FileInfo]) -> list[FileInfo]:
    """Drop overlays, and the probability rasters that have a mask."""
    primary_files = [file for file in predictions if not is_auxiliary_output(file)]
    mask_keys = {_compute_key(file) for file in primary_files if not is_vector(file)}
    probability_files = [file for file in predictions if Path(file.name).stem.endswith(PROBABILITY_SUFFIX)]
    return primary_files + [file for file in probability_files if _compute_key(file) not in mask_keys]


def _list_targets(
    truths: list[FileInfo], truth_path: str, predictions: list[FileInfo], layer: str | None, aoi_file: FileInfo | None
) -> tuple[list[_Target], list[str]]:
    pairing = pair_files(
        list_files(Path(truth_path)) if is_collection(truth_path) else truths, layer=layer, aoi_file=aoi_file
    )
    has_images = bool(pairing.pairs)  # then it is a whole data set, whose predictions are named after its images
    masks = [file for file in predictions if not is_vector(file)]
    plain_truths = [file for file in truths if file.suffix != ".json" or (len(truths) == 1 and is_geojson(file))]
    if not has_images and not plain_truths:
        name_sources = [replace(file, name=MASK_SUFFIX.sub("", file.name)) for file in masks]
        pairing = pair_annotations(name_sources, truths)
        if pairing.notes or not pairing.pairs:  # an annotated image without a prediction must not go unscored
            pairing.errors += pairing.notes or ["it has no labelme or COCO annotation of a predicted mask"]
    if (has_images or not plain_truths) and pairing.errors:
        raise DataError("\n  ".join([f"{truth_path} has errors:", *pairing.errors]))
    if pairing.pairs:
        return [_Target(pair.image, pair, pair.image if has_images else None) for pair in pairing.pairs], pairing.notes

    truths = [file for file in plain_truths if not aoi_file or file.path != aoi_file.path]
    if masks and not is_collection(truth_path):
        is_named_after_mask = any(_PredictionIndex(masks).find_candidates(truths[0]))
        if is_vector(truths[0]) or not is_named_after_mask:
            is_area_label = len(masks) > 1 or not is_vector(truths[0])
            return [_Target(mask, Pair(mask, truths[0], is_area_label=is_area_label)) for mask in masks], []
    return [_Target(file, Pair(file, file)) for file in truths], []
