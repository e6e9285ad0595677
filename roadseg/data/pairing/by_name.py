"""Pairing by name.

A label is a vector file, or a raster with a word such as "mask" in its directory or else in its name. It belongs to
the image whose path is equal once such words are removed.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import PurePosixPath

from roadseg.data.pairing.naming import (
    LABEL_WORDS,
    ROLE_WORDS,
    DirectoryWords,
    PathKey,
    compute_path_key,
    compute_text_key,
    get_directory,
    get_stem,
    is_label_directory,
    normalize_text,
    remove_leading_zeros,
    split_words,
)
from roadseg.data.pairs import Pair, Pairing
from roadseg.errors import format_truncated_list
from roadseg.files import FileInfo, read_head
from roadseg.geo.class_names import is_other_name, is_road_name
from roadseg.geo.rasters import RASTER_SUFFIXES
from roadseg.geo.vector_formats import VECTOR_SUFFIXES

WILDCARD_EXPRESSIONS = {"**/": "((?:.*/)?)", "*": "([^/]*)", "?": "([^/])"}
PATTERN_HINT = "or select the files with data.images and data.labels"
JSON_HEAD_BYTES = 4096
GEOJSON_MEMBER = re.compile(rb'"(features|geometry|coordinates)"\s*:')
KML_SUFFIXES = {".kml", ".kmz"}  # more often a footprint than a label
PART_WORDS = ROLE_WORDS | {"part", "region", "instance", "tag"}  # they name no class

KeyedFiles = dict[FileInfo, PathKey]


def is_geojson(file: FileInfo) -> bool:
    """Return whether a `.json` file is empty, or starts like GeoJSON."""
    return file.size <= 0 or bool(GEOJSON_MEMBER.search(read_head(file.path, JSON_HEAD_BYTES).replace(b"\0", b"")))


def classify_by_name(files: list[FileInfo], directory_words: DirectoryWords) -> tuple[KeyedFiles, KeyedFiles]:
    """Return the images and the labels among `files`."""
    roles = {directory: is_label_directory(components) for directory, components in directory_words.items()}
    directories_differ = any(roles.values()) and not all(roles.values())
    images: KeyedFiles = {}
    labels: KeyedFiles = {}
    for file in files:
        is_label = roles[get_directory(file)] if directories_differ else None
        if file.suffix == ".json" and not (is_label and is_geojson(file)):
            continue  # more often metadata or an annotation
        if is_label is None:
            is_label = not LABEL_WORDS.isdisjoint(split_words(get_stem(file)))
        if is_label or file.suffix in VECTOR_SUFFIXES:
            labels[file] = compute_path_key(file)
        else:
            images[file] = compute_path_key(file)
    return images, labels


def select_by_pattern(files: list[FileInfo], pattern: str) -> KeyedFiles:
    """Return the files that match a glob pattern or lie in a directory, keyed by the text that the wildcards match."""
    pattern = normalize_text(PurePosixPath(pattern.replace("\\", "/")).as_posix())
    has_wildcard = "*" in pattern or "?" in pattern
    if not has_wildcard and PurePosixPath(pattern).suffix not in RASTER_SUFFIXES | VECTOR_SUFFIXES:
        pattern += "/**/*"
    tokens = re.split(r"(\*\*/|\*|\?)", pattern)
    expression = re.compile("".join(WILDCARD_EXPRESSIONS.get(token) or re.escape(token) for token in tokens))
    selected = {}
    for file in files:
        match = expression.fullmatch(normalize_text(file.name))
        if match:
            selected[file] = compute_text_key("/".join(match.groups()).removesuffix(file.suffix))
    return selected


def group_by_key(files: KeyedFiles) -> dict[PathKey, list[FileInfo]]:
    """Return the files of each key."""
    groups = defaultdict(list)
    for file, key in files.items():
        groups[key].append(file)
    return groups


def pair_by_name(images: KeyedFiles, labels: KeyedFiles, layer: str | None) -> Pairing:
    """Pair each image with the label of its key, or else its partial masks, or else a vector file of its area.

    Args:
        images: The images.
        labels: The labels.
        layer: The stem of the vector file to choose, where an area has several.
    """
    labels = {file: key for file, key in labels.items() if file.suffix not in KML_SUFFIXES} or labels
    pairing = match_by_key(*_unpad_unmatched_keys(images, labels))
    pairing.pairs += _match_partial_masks(images, labels, pairing)
    pairing.pairs += _match_area_labels(images, labels, layer, pairing)
    return pairing


def _unpad_unmatched_keys(images: KeyedFiles, labels: KeyedFiles) -> tuple[KeyedFiles, KeyedFiles]:
    """Remove the leading zeros of the keys that only one side has, unless that gives a key that both sides have."""
    matched_keys = set(images.values()) & set(labels.values())

    def unpad_key(key: PathKey) -> PathKey:
        if key in matched_keys:
            return key
        unpadded_key = remove_leading_zeros(key)
        return key if unpadded_key in matched_keys else unpadded_key

    unpadded_images = {file: unpad_key(key) for file, key in images.items()}
    return unpadded_images, {file: unpad_key(key) for file, key in labels.items()}


def match_by_key(images: KeyedFiles, labels: KeyedFiles) -> Pairing:
    """Pair the images and the labels that have equal keys. An ambiguous case is an error."""
    label_groups = group_by_key(labels)
    pairing = Pairing()
    for key, image_group in group_by_key(images).items():
        label_group = label_groups.get(key)
        if not label_group:
            continue
        pairs = []
        for image in image_group:
            candidates = label_group
            if len(image_group) > 1:  # stems that differ only in role words, such as sat_1 and img_1, must be equal
                candidates = [label for label in label_group if get_stem(label) == get_stem(image)]
            if len(candidates) > 1:
                names = format_truncated_list([label.name for label in candidates])
                pairing.errors.append(f"{image.name} has several labels ({names}); keep one, {PATTERN_HINT}")
            if candidates:
                pairs.append(Pair(image, candidates[0]))
        if not pairs or len({pair.label for pair in pairs}) < len(pairs):
            names = format_truncated_list([image.name for image in image_group])
            pairing.errors.append(f"{names} all match the label {label_group[0].name}; keep one, {PATTERN_HINT}")
        pairing.pairs += pairs
    return pairing


def _flatten_key(key: PathKey) -> tuple[str, ...]:
    directories, stem = key
    return tuple(" ".join(directories + stem).split())


def _match_partial_masks(images: KeyedFiles, labels: KeyedFiles, pairing: Pairing) -> list[Pair]:
    """Pair unpaired images with the rasters whose path continues theirs, as `a-road-0.png` and `a/1.png` do for `a`."""
    paired_files = {file for pair in pairing.pairs for file in (pair.image, pair.label)}
    images_by_words = defaultdict(list)
    for image, key in images.items():
        images_by_words[_flatten_key(key)].append(image)
    class_names: dict[FileInfo, dict[FileInfo, str]] = defaultdict(dict)  # by image and label
    for label in labels:
        if label in paired_files or label.suffix in VECTOR_SUFFIXES:
            continue
        words = _flatten_key(labels[label])
        if not any(words[:length] in images_by_words for length in range(1, len(words))):
            words = _flatten_key(compute_path_key(label))  # a pattern's key lacks the text between its wildcards
        length = next((length for length in range(len(words) - 1, 0, -1) if words[:length] in images_by_words), 0)
        owners = images_by_words[words[:length]] if length else []
        if len(owners) == 1 and owners[0] not in paired_files:
            suffix_words = split_words(get_stem(label))
            extra_words = [word for word in words[length:] if not word.isdigit() and word not in PART_WORDS]
            is_road = is_road_name(" ".join(set(suffix_words) - set(split_words(get_stem(owners[0])))))
            class_names[owners[0]][label] = "road" if is_road else " ".join(extra_words)

    names = {name for by_label in class_names.values() for name in by_label.values()}
    road_name = "road" if "road" in names else next(iter(names), "")
    if road_name != "road" and (len(names) > 1 or is_other_name(road_name)):
        return []
    pairs = []
    for image, by_label in class_names.items():
        masks = [label for label, name in by_label.items() if name == road_name]
        if masks:
            pairs.append(Pair(image, masks[0], extra_labels=tuple(masks[1:])))
    return pairs


def _match_area_labels(images: KeyedFiles, labels: KeyedFiles, layer: str | None, pairing: Pairing) -> list[Pair]:
    """Pair each directory of unpaired images with the nearest vector file that no image is named after."""
    paired_label_directories = {get_directory(pair.label) for pair in pairing.pairs}
    area_labels = defaultdict(list)
    for file, (directories, _) in labels.items():
        if file.suffix in VECTOR_SUFFIXES and get_directory(file) not in paired_label_directories:
            area_labels[directories].append(file)
    labeled_directories = {get_directory(pair.image) for pair in pairing.pairs}
    unlabeled_images = defaultdict(list)
    for image in images:
        if get_directory(image) not in labeled_directories:
            unlabeled_images[get_directory(image)].append(image)
    ancestors = {
        directory: [images[members[0]][0][:depth] for depth in range(len(images[members[0]][0]), -1, -1)]
        for directory, members in unlabeled_images.items()
    }
    has_nearby_label = any(ancestor in area_labels for chain in ancestors.values() for ancestor in chain)
    # An extract that was unpacked into a directory of its own is neither beside nor above the images.
    distant_labels = (
        [] if pairing.pairs or has_nearby_label else [file for files in area_labels.values() for file in files]
    )

    pairs = []
    for directory, members in unlabeled_images.items():
        nearby = (area_labels[ancestor] for ancestor in ancestors[directory] if ancestor in area_labels)
        candidates = _select_road_files(next(nearby, distant_labels), layer)
        if len(candidates) == 1:
            pairs += [Pair(image, candidates[0], is_area_label=True) for image in members]
        elif candidates:
            names = format_truncated_list([file.name for file in candidates])
            pairing.errors.append(
                f"any of {names} could label the images in {directory or '.'}; name one without its suffix in "
                f"data.layer, {PATTERN_HINT}"
            )
    return pairs


def _select_road_files(files: list[FileInfo], layer: str | None) -> list[FileInfo]:
    """Narrow the vector files of an area as the layers of one file are: by `layer`, or else by their names."""
    stems = {file: PurePosixPath(file.name).stem for file in files}
    return (
        [file for file in files if layer and stems[file].lower() == layer.lower()]
        or [file for file in files if is_road_name(stems[file])]
        or [file for file in files if not is_other_name(stems[file])]
        or files
    )


def report_unpaired_images(images: Collection[FileInfo], pairing: Pairing) -> None:
    """Add to `pairing` the images without a label: as errors among masks, and otherwise as notes.

    Labeling tools and SpaceNet omit the file of an image that has no shapes, which may or may not have roads.
    """
    paired_images = {pair.image for pair in pairing.pairs}
    labeled_directories = {get_directory(pair.image) for pair in pairing.pairs}
    mask_directories = {
        get_directory(pair.image) for pair in pairing.pairs if pair.raster_labels and not pair.is_area_label
    }
    skipped_names = []
    skipped_directories = set()
    for image in images:
        directory = get_directory(image)
        if image in paired_images:
            continue
        if directory in mask_directories:
            pairing.errors.append(f"{image.name} has no label; add one, or move the image away")
        elif directory in labeled_directories:
            skipped_names.append(image.name)
        else:
            skipped_directories.add(directory or ".")
    if skipped_names:
        pairing.notes.append(
            f"skipped {len(skipped_names)} images without a label: {format_truncated_list(skipped_names)}"
        )
    if skipped_directories and pairing.pairs:
        pairing.notes.append(
            f"skipped directories without labels: {format_truncated_list(sorted(skipped_directories))}"
        )
