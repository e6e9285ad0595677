"""Finding the images and labels of a data set: by their names or, where those do not tell, by their content."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from roadseg.data.pairing.by_content import (
    classify_by_content,
    pair_annotations,
    pair_by_location,
    pair_by_shared_words,
)
from roadseg.data.pairing.by_name import (
    PATTERN_HINT,
    KeyedFiles,
    classify_by_name,
    is_geojson,
    pair_by_name,
    report_unpaired_images,
    select_by_pattern,
)
from roadseg.data.pairing.naming import (
    TEST_WORDS,
    VAL_WORDS,
    DirectoryWords,
    compute_directory_words,
    get_directory,
    get_stem,
    normalize_text,
)
from roadseg.data.pairs import Pair, Pairing
from roadseg.errors import DataError, format_truncated_list
from roadseg.files import FileInfo, read_head, read_text
from roadseg.geo.rasters import RASTER_SUFFIXES, open_raster
from roadseg.geo.vector_formats import VECTOR_FORMAT_LIST, VECTOR_SUFFIXES
from roadseg.geo.writer import ORIGIN_TAG
from roadseg.parallel import thread_map

PROVENANCE_HEAD_BYTES = 4096
SUPPORTED_LABELS = f"mask images, labelme and COCO JSON, {VECTOR_FORMAT_LIST}"
UNSUPPORTED_SUFFIXES = {
    *(".ecw", ".sid", ".nc", ".hdf", ".h5", ".ntf", ".nitf", ".heic", ".heif", ".avif", ".jxl", ".dng", ".tga", ".psd"),
    *(".npy", ".npz", ".mat", ".nii", ".mbtiles", ".pmtiles", ".parquet", ".geojsonl", ".gml", ".gpx", ".dxf", ".tab"),
    *(".gdbtable", ".o5m", ".bz2", ".gz", ".zip", ".7z", ".rar", ".tar"),
}
SIDECAR_SUFFIXES = {
    ".prj",
    ".dbf",
    ".shx",
    ".cpg",
    ".qix",
    ".ovr",
    ".msk",
    ".tfw",
    ".pgw",
    ".jgw",
    ".wld",
    ".db",
    ".md",
}


def is_auxiliary_output(file: FileInfo) -> bool:
    """Return whether `file` is named like an overlay or a probability raster that prediction writes beside a mask."""
    return get_stem(file).endswith(("_overlay", "_probability"))


def pair_files(
    files: list[FileInfo],
    image_pattern: str | None = None,
    label_pattern: str | None = None,
    *,
    layer: str | None = None,
    aoi_file: FileInfo | None = None,
) -> Pairing:
    """Pair images with labels.

    Args:
        files: The files of a data set.
        image_pattern: A glob pattern or a directory that selects the images. It requires `label_pattern`.
        label_pattern: The same for the labels. Files pair where the wildcards match the same text.
        layer: The stem of the vector file to choose, where an area has several.
        aoi_file: The area of interest, which is a label only if there is no other.

    Returns:
        The pairs, sorted by image. Problems are listed in the result, not raised.
    """
    notes: list[str] = []
    readable = [file for file in files if file.suffix in RASTER_SUFFIXES | VECTOR_SUFFIXES]
    if not label_pattern:
        readable = _remove_predictions(readable, notes)
    readable = _remove_aoi(readable, aoi_file)
    directory_words = compute_directory_words(readable)
    has_files = bool(readable)
    readable = _remove_test_files(readable, directory_words, notes)
    if has_files and not readable:
        error = "all files are in directories whose names mark test data; give training data, or rename the directories"
        return Pairing(errors=[error], notes=notes)
    if image_pattern and label_pattern:
        labels = select_by_pattern(readable, label_pattern)
        rasters = [file for file in readable if file.suffix in RASTER_SUFFIXES and file not in labels]
        images = select_by_pattern(
            [file for file in rasters if not is_auxiliary_output(file)] or rasters, image_pattern
        )
        attempts = _generate_attempts(images, labels, layer, None)
    else:
        images, labels = classify_by_name(readable, directory_words)
        attempts = _generate_attempts(images, labels, layer, readable)
    pairing = _select_attempt(attempts)
    pairing.notes[:0] = notes
    pairing.pairs = _assign_splits(pairing.pairs, files, directory_words, pairing.notes)

    unsupported_names = [file.name for file in files if file.suffix in UNSUPPORTED_SUFFIXES]
    if not pairing.pairs and not pairing.errors:
        pairing.errors.append(_format_no_pairs_error(files, list(images), list(labels)))
    elif unsupported_names:
        pairing.notes.append(f"skipped formats that roadseg does not read: {format_truncated_list(unsupported_names)}")
    return pairing


def _generate_attempts(
    images: KeyedFiles, labels: KeyedFiles, layer: str | None, files: list[FileInfo] | None
) -> Iterator[Pairing]:
    """Yield the result of each method of pairing. Later methods classify `files` anew, unless that is None."""
    json_files = [file for file in files or labels if file.suffix == ".json"]
    if files is None:
        labels = {file: key for file, key in labels.items() if file.suffix != ".json" or is_geojson(file)}
    by_name = _complete_pairing(pair_by_name(images, labels, layer), list(images), list(labels))
    yield by_name
    if by_name.pairs:
        return
    annotation_files = [file for file in json_files if not is_geojson(file)]
    yield _complete_pairing(pair_annotations(images, annotation_files), list(images), [])
    image_files, label_files = (list(images), list(labels)) if files is None else classify_by_content(files)
    if image_files and label_files:
        yield _complete_pairing(pair_by_shared_words(image_files, label_files), image_files, label_files)
        yield _complete_pairing(pair_by_location(image_files, label_files), image_files, label_files)
    if len(label_files) == 1 and label_files[0].suffix == ".json":
        yield Pairing([Pair(image, label_files[0], is_area_label=True) for image in image_files])


def _select_attempt(attempts: Iterator[Pairing]) -> Pairing:
    """Return the first result with pairs and no errors, or else the most informative failure."""
    failures = []
    for attempt in attempts:
        if attempt.pairs and not attempt.errors:
            return attempt
        failures.append(attempt)
    return max(failures, key=lambda failure: (bool(failure.pairs), bool(failure.errors)))


def _complete_pairing(pairing: Pairing, images: list[FileInfo], labels: list[FileInfo]) -> Pairing:
    report_unpaired_images(images, pairing)
    paired_labels = {file for pair in pairing.pairs for file in (pair.label, *pair.extra_labels)}
    unpaired_names = [file.name for file in labels if file not in paired_labels]
    if unpaired_names and pairing.pairs:
        pairing.notes.append(f"skipped labels without an image: {format_truncated_list(unpaired_names)}")
    return pairing


def _remove_predictions(files: list[FileInfo], notes: list[str]) -> list[FileInfo]:
    """Remove the outputs of `roadseg predict`, which would be taken for labels or images."""
    candidates = [file for file in files if get_stem(file).endswith(("_mask", "_roads"))]
    outputs = {
        file for file, is_output in zip(candidates, thread_map(_has_provenance, candidates), strict=True) if is_output
    }
    outputs.update(filter(is_auxiliary_output, files))
    if outputs:
        names = format_truncated_list(sorted(file.name for file in outputs))
        notes.append(f"skipped predictions, which are labels only if data.images and data.labels select them: {names}")
    return [file for file in files if file not in outputs]


def _has_provenance(file: FileInfo) -> bool:
    try:
        if file.suffix not in (".tif", ".tiff"):  # the other formats store it first, and this is much faster
            return ORIGIN_TAG.encode() in read_head(file.path, PROVENANCE_HEAD_BYTES)
        with open_raster(file.path) as raster:
            return ORIGIN_TAG in raster.tags()
    except (DataError, OSError):
        return False  # it is reported when it is read as a label


def _remove_aoi(files: list[FileInfo], aoi_file: FileInfo | None) -> list[FileInfo]:
    """Remove the area of interest, unless it is the only vector file and a GeoPackage, which may hold roads too."""
    if not aoi_file:
        return files
    copies = [file for file in files if file.size == aoi_file.size and file.suffix == aoi_file.suffix]
    copies = [file for file in copies if file.compute_checksum() == aoi_file.compute_checksum()]
    others = [file for file in files if file not in copies]
    has_other_labels = any(classify_by_name(others, compute_directory_words(others))[1])
    return files if aoi_file.suffix == ".gpkg" and not has_other_labels else others


def _remove_test_files(files: list[FileInfo], directory_words: DirectoryWords, notes: list[str]) -> list[FileInfo]:
    test_roots = {}
    for directory, components in directory_words.items():
        depths = [depth for depth, words in enumerate(components) if words & TEST_WORDS]
        if depths:
            test_roots[directory] = "/".join(directory.split("/")[: depths[0] + 1])
    if test_roots:
        notes.append(f"skipped test data: {format_truncated_list(sorted(set(test_roots.values())))}")
    return [file for file in files if get_directory(file) not in test_roots]


def _assign_splits(
    pairs: list[Pair], files: Sequence[FileInfo], directory_words: DirectoryWords, notes: list[str]
) -> list[Pair]:
    """Sort `pairs`, mark those of a validation directory or list, and drop those of a test list, as in Pascal VOC."""
    val_stems: set[str] = set()
    test_stems: set[str] = set()
    for file in files:
        is_split_list = file.suffix == ".txt" and get_directory(file).lower().endswith("imagesets/segmentation")
        if is_split_list and get_stem(file) in VAL_WORDS | TEST_WORDS:
            stems = {normalize_text(PurePosixPath(line.strip()).name) for line in read_text(file.path).splitlines()}
            if get_stem(file) in VAL_WORDS:
                val_stems |= stems
            else:
                test_stems |= stems
                notes.append(f"skipped test data: the images in {file.name}")
    result = []
    for pair in sorted(pairs, key=lambda pair: pair.image):
        stem = get_stem(pair.image)
        in_val_directory = any(words & VAL_WORDS for words in directory_words[get_directory(pair.image)])
        if stem not in test_stems:
            result.append(
                replace(pair, in_val_directory=pair.in_val_directory or in_val_directory or stem in val_stems)
            )
    return result


def _format_no_pairs_error(files: list[FileInfo], images: list[FileInfo], labels: list[FileInfo]) -> str:
    known_suffixes = (RASTER_SUFFIXES | VECTOR_SUFFIXES | SIDECAR_SUFFIXES) - {".json"}
    others = [file for file in files if file.suffix not in known_suffixes and not file.name.endswith(".aux.xml")]
    suffix_counts = Counter(file.suffix or "no suffix" for file in others if file not in labels)
    if not images:
        message = f"found no image; roadseg reads {', '.join(sorted(RASTER_SUFFIXES))}"
    elif labels:
        message = (
            f"no image has a label: the names of the images, such as {images[0].name}, do not match those of the "
            f"labels, such as {labels[0].name}; give each label its image's name, {PATTERN_HINT}"
        )
    else:
        message = (
            f"no image has a label, such as masks/NAME.png for {images[0].name}; give the directory that holds both, "
            f"{PATTERN_HINT}. Labels may be {SUPPORTED_LABELS}"
        )
    if suffix_counts:
        listing = format_truncated_list([f"{suffix} ({count})" for suffix, count in suffix_counts.most_common()])
        message += f". These files are in formats that roadseg does not read: {listing}"
    return message
