"""The tables in which labeling tools name the values of their masks."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from roadseg.data.labels.values import parse_value
from roadseg.errors import DataError
from roadseg.files import FileInfo, read_text

# Roboflow's _classes.csv, CamVid's class_dict.csv and label_colors.txt, and CVAT's labelmap.txt.
TABLE_NAME = re.compile(r"_?(classes|class_?(dict|names|map)|label_?(map|colors))\.(csv|txt)", re.IGNORECASE)
MAX_TABLE_BYTES = 2**16
SEPARATORS = re.compile(r"""[\s,;:|"']+""")
INTEGER = re.compile(r"\d+(\.0+)?")


def read_class_names(files: Iterable[FileInfo]) -> dict[float, str]:
    """Return the name of each class index and color in the class tables among `files`.

    Raises:
        DataError: Two tables give one value different names.
    """
    names: dict[float, str] = {}
    for file in files:
        if not TABLE_NAME.fullmatch(PurePosixPath(file.name).name) or not 0 < file.size <= MAX_TABLE_BYTES:
            continue
        for value, name in _parse_table(read_text(file.path)).items():
            if names.setdefault(value, name).lower() != name.lower():
                raise DataError(
                    f"{file.path} calls a class {name!r} that another table calls {names[value]!r}; "
                    "export the masks with one list of classes"
                )
    return names


def _parse_table(text: str) -> dict[float, str]:
    """Parse rows of a name with an index, an RGB color or both, in any order and with any separator."""
    names: dict[float, str] = {}
    for line in text.splitlines():
        tokens = [token for token in SEPARATORS.split(line) if token]
        numbers = [int(float(token)) for token in tokens if INTEGER.fullmatch(token)]
        name = " ".join(token for token in tokens if not INTEGER.fullmatch(token))
        if not name or name.startswith("#"):
            continue
        if len(numbers) in (3, 4) and max(numbers[-3:]) <= 255:
            names[parse_value(f"#{bytes(numbers[-3:]).hex()}")] = name
        if len(numbers) in (1, 4):
            names[numbers[0]] = name
    return names
