"""Parsing the words of a path, which determine whether a file is an image or a label, and which sample it is."""

import posixpath
import re
import unicodedata
from collections.abc import Collection
from pathlib import PurePosixPath

from roadseg.files import FileInfo
from roadseg.geo.rasters import RASTER_SUFFIXES

LABEL_WORDS = {"mask", "masks", "label", "labels", "groundtruth", "truth", "gt", "annot", "annotation", "annotations"}
IMAGE_WORDS = {"image", "images", "img", "imgs", "imagery", "sat", "satellite", "photo", "photos", "rgb"}
# These mark a label directory only if its name has no word outside KNOWN_WORDS.
WEAK_LABEL_WORDS = {"map", "maps", "road", "roads", "geojson", "spacenetroads", "target", "targets"}
ROLE_WORDS = LABEL_WORDS | IMAGE_WORDS | WEAK_LABEL_WORDS | {"ground", "ps", "pansharpen"}
VAL_WORDS = {"val", "valid", "validation"}
TEST_WORDS = {"test", "testing"}
KNOWN_WORDS = ROLE_WORDS | VAL_WORDS | TEST_WORDS | {"train", "training", "set"}
MINUS_SIGN = re.compile(r"(?<![^\W_])-(?=\d)")  # as in tile_-3_5; in tile-3, the hyphen is a separator
LEADING_ZEROS = re.compile(r"\b0+(?=\d)")

PathKey = tuple[tuple[str, ...], tuple[str, ...]]  # the directories and the stem, without role words
DirectoryWords = dict[str, list[set[str]]]  # for each directory, the words of each component of its path


def normalize_text(text: str) -> str:
    """Return `text` in lower case and in Unicode's composed form."""
    return unicodedata.normalize("NFC", text).lower()


def split_words(text: str) -> list[str]:
    """Split `text` into normalized runs of letters and runs of digits. A minus sign becomes the word "minus"."""
    text = normalize_text(text).replace("annot", " annot")  # CamVid appends it without a separator
    text = MINUS_SIGN.sub(" minus ", text)
    return re.findall(r"[^\W\d_]+|\d+", text)


def get_directory(file: FileInfo) -> str:
    """Return the directory of `file` relative to the root, which is itself the empty string."""
    return file.name.rpartition("/")[0]


def get_stem(file: FileInfo) -> str:
    """Return the normalized name of `file` without its suffix."""
    return normalize_text(PurePosixPath(file.name).stem)


def compute_text_key(path: str) -> PathKey:
    """Return the key of a `path` that has no suffix."""
    *directories, stem = (_remove_role_words(component) for component in path.split("/"))
    return tuple(filter(None, directories)), (stem,)


def _remove_role_words(text: str) -> str:
    return " ".join(word for word in split_words(text) if word not in ROLE_WORDS)


def compute_path_key(file: FileInfo) -> PathKey:
    """Return a key that is equal for an image and its label."""
    return compute_text_key(file.name[: -len(file.suffix)])


def remove_leading_zeros(key: PathKey) -> PathKey:
    """Return `key` with its numbers unpadded, so that `007` equals `7`."""
    directories, stem = (tuple(LEADING_ZEROS.sub("", text) for text in texts) for texts in key)
    return directories, stem


def compute_directory_words(files: Collection[FileInfo]) -> DirectoryWords:
    """Return the words of the directories of `files`.

    A directory that holds the whole data set, such as `road_test_v2`, has no words unless all are known ones.
    """
    raster_directories = {get_directory(file) for file in files if file.suffix in RASTER_SUFFIXES}
    common_depth = len(PurePosixPath(posixpath.commonpath(list(raster_directories) or [""])).parts)
    result = {}
    for directory in set(map(get_directory, files)):
        components = [set(split_words(name)) for name in directory.split("/")]
        result[directory] = [
            words if depth >= common_depth or words <= KNOWN_WORDS else set() for depth, words in enumerate(components)
        ]
    return result


def is_label_directory(components: list[set[str]]) -> bool | None:
    """Return whether a directory holds labels or images, by the innermost component that says so, or else None."""
    for words in reversed(components):
        has_weak_label_word = bool(words & WEAK_LABEL_WORDS) and words <= KNOWN_WORDS - IMAGE_WORDS
        has_label_word = bool(words & LABEL_WORDS) or has_weak_label_word
        if has_label_word != bool(words & IMAGE_WORDS):
            return has_label_word
    return None
