"""The metadata that a model file stores beside its ONNX graph."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Self

import numpy as np

from roadseg.errors import ModelError

FORMAT_VERSION = 1
FORMAT_VERSION_KEY = "roadseg_format_version"
MAX_STRIDE = 128
MIN_SCALE = 1 / 16
MAX_SCALE = 2
MAX_PIXEL_SIZE_M = 10_000


@dataclass(frozen=True)
class ModelMetadata:
    """What prediction must know about a network. The model file stores each field as a JSON property.

    Attributes:
        scale: Working pixels per pixel of the training imagery.
        stride: The height and width of a tile must be multiples of this.
        pixel_size_m: Pixel size of the training imagery, if known.
        decision_threshold: A probability above this is road.
        dtype: Data type of the training imagery.
        stretch: For each band, the values of the training imagery that map to 0 and 255. None for 8-bit imagery.
        band_count: Number of bands of the training imagery.
        bands: The 1-based band indices that training selected, or None for red, green and blue.
        source_run: The id of the MLflow run.
        license_notice: Terms of use that `roadseg predict` prints.
        lightweight: Whether inference needs under about 100 bytes per working pixel, as `fpn` does. Prediction then
            uses larger tiles, and runs one tile per CPU at a time.
        crs_aligned: Whether prediction fixes its tiles to the CRS of a georeferenced scene, so that the result does not
            depend on where the scene was cut. Models of release 0.1 lack it, and so keep their results.

    Raises:
        ValueError: A field is out of range.
    """

    scale: float
    stride: int
    pixel_size_m: float | None = None
    decision_threshold: float = 0.5
    dtype: str = "uint8"
    stretch: list[list[float]] | None = None
    band_count: int = 3
    bands: list[int] | None = None
    source_run: str = ""
    license_notice: str = ""
    lightweight: bool = False
    crs_aligned: bool = False

    def __post_init__(self) -> None:
        is_valid = {
            "scale": MIN_SCALE <= self.scale <= MAX_SCALE,
            "stride": self.stride in range(1, MAX_STRIDE + 1),
            "pixel_size_m": self.pixel_size_m is None or 0 < self.pixel_size_m < MAX_PIXEL_SIZE_M,
            "decision_threshold": 0 < self.decision_threshold < 1,
            "stretch": self.stretch is None or np.diff(np.reshape(self.stretch, (3, 2))).min() > 0,
            "bands": self.bands is None or (len(self.bands) == 3 and min(self.bands) >= 1),
            "license_notice": isinstance(self.license_notice, str),
        }
        for name, field_is_valid in is_valid.items():
            if not field_is_valid:
                raise ValueError(f"{name}={getattr(self, name)!r} is out of range")

    @classmethod
    def from_properties(cls, properties: Mapping[str, str], model_name: str) -> Self:
        """Parse the metadata properties of an ONNX file. A field that an older file lacks takes its default.

        Args:
            properties: JSON values by key.
            model_name: The name of the model in error messages.

        Raises:
            ModelError: The properties are absent, corrupt, or of a newer format version.
        """
        if FORMAT_VERSION_KEY not in properties:
            raise ModelError(f"{model_name} is not a roadseg model; use a model.onnx that `roadseg train` wrote")
        try:
            version = int(properties[FORMAT_VERSION_KEY])
            if version > FORMAT_VERSION:
                raise ModelError(
                    f"{model_name} has format version {version}, expected at most {FORMAT_VERSION}; upgrade roadseg"
                )
            names = [field.name for field in fields(cls) if field.name in properties]
            return cls(**{name: json.loads(properties[name]) for name in names})
        except (ValueError, TypeError) as error:
            raise ModelError(f"{model_name} has corrupt metadata ({error}); copy or export the file again") from error

    def to_properties(self) -> dict[str, str]:
        """Return the metadata properties to store in an ONNX file."""
        values = {FORMAT_VERSION_KEY: FORMAT_VERSION, **asdict(self)}
        return {key: json.dumps(value) for key, value in values.items()}
