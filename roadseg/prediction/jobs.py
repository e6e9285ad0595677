"""The job of predicting one scene, and which of its outputs must and may be written."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from roadseg.errors import OutputError, format_truncated_list
from roadseg.geo.grid import RasterGrid
from roadseg.hashing import compute_digest
from roadseg.prediction.provenance import Provenance, is_output_complete

if TYPE_CHECKING:
    from roadseg.geo.pixel_area import PixelArea

MAX_NAMED_FILES = 20


class OutputKind(StrEnum):
    """The kinds of output. Each value is the end of the output's file stem."""

    MASK = "mask"
    OVERLAY = "overlay"
    PROBABILITY = "probability"
    ROADS = "roads"


@dataclass(frozen=True)
class PredictionOptions:
    """The settings of a batch.

    Attributes:
        kinds: The outputs to write for each input.
        tta: Whether to average over the eight flips and rotations.
        pixel_size_m: The pixel size of inputs without georeferencing.
        bands: Three 1-based band indices, or None to select them for the model.
        bridge: Whether to join the road graph across short gaps.
        overwrite: Whether to replace existing outputs.
        threshold: A probability above this is road. None stands for the model's own threshold.
        aoi_path: A vector file of the polygons to predict, or None to predict everything.
        mosaic_name: If given, the inputs form one scene with this name.
    """

    kinds: tuple[OutputKind, ...] = (OutputKind.MASK,)
    tta: bool = False
    pixel_size_m: float | None = None
    bands: list[int] | None = None
    bridge: bool = True
    overwrite: bool = False
    threshold: float | None = None
    aoi_path: Path | None = None
    mosaic_name: str | None = None


@dataclass(frozen=True)
class InputImage:
    """An image, or a mosaic of images. The attributes from `grid` on come from its header.

    Attributes:
        name: The name in messages.
        path: The absolute or remote path that GDAL opens. It is empty for a mosaic.
        relative_path: The path below the output directory after which its outputs are named.
        is_discovered: Whether it was found in a directory, and not named by the user.
        grid: None without usable georeferencing.
        is_geotiff: Whether its outputs are GeoTIFFs, and not PNGs.
        digest: Identifies its state and its `area`.
        pixel_count: The number of pixels to predict.
        area: The part to predict, or None for all of it.
    """

    name: str
    path: str
    relative_path: Path
    is_discovered: bool = False
    grid: RasterGrid | None = None
    is_geotiff: bool = False
    digest: str = ""
    pixel_count: int = 0
    area: "PixelArea | None" = None


@dataclass(frozen=True)
class Job:
    """The prediction of one scene. It is picklable.

    Attributes:
        scene: The image or the mosaic.
        mosaic_images: The images of a mosaic, and otherwise empty.
        output_paths: The path of every kind of output, whether or not it is requested.
        model_digest: Identifies the model.
        options: The settings of the batch.
    """

    scene: InputImage
    mosaic_images: Sequence[InputImage]
    output_paths: dict[OutputKind, Path]
    model_digest: str
    options: PredictionOptions

    def get_provenance(self, kind: OutputKind, bridge: bool | None = None) -> Provenance:
        """Return the provenance of an output of this job. `bridge` overrides the option for a road graph."""
        values: list[object] = [(self.options.tta, self.options.pixel_size_m, self.options.bands)]
        if self.options.threshold:
            values.append(self.options.threshold)
        if kind == OutputKind.ROADS:
            values.append(self.options.bridge if bridge is None else bridge)
        return Provenance(self.model_digest, compute_digest(*values), self.scene.digest)

    def inspect_outputs(self) -> "OutputState":
        """Compare the files at `output_paths` with the outputs of this job."""
        state = OutputState([], [], [])
        for kind, path in self.output_paths.items():
            is_requested = kind in self.options.kinds
            if is_requested and (self.options.overwrite or not path.exists()):
                state.pending_kinds.append(kind)
            elif path.is_file():
                self._inspect_existing_output(kind, is_requested, state)
            elif is_requested:
                state.conflicts.append(f"{path} (not a file)")
        return state

    def _inspect_existing_output(self, kind: OutputKind, is_requested: bool, state: "OutputState") -> None:
        path = self.output_paths[kind]
        actual, expected = Provenance.from_output(path), self.get_provenance(kind)
        if is_requested and actual == expected:
            if not is_output_complete(path):
                state.pending_kinds.append(kind)
        elif is_requested or actual not in (None, expected, self.get_provenance(kind, not self.options.bridge)):
            if self.options.overwrite:
                state.stale_paths.append(path)
            else:
                state.conflicts.append(f"{path} ({expected.describe_difference(actual)})")


@dataclass(frozen=True)
class OutputState:
    """What a job must do with its output paths.

    Attributes:
        pending_kinds: The requested outputs that must be written.
        stale_paths: Earlier outputs that are not requested and would contradict the new ones, and must be deleted.
        conflicts: Descriptions of the files that may not be replaced or deleted without the overwrite option.
    """

    pending_kinds: list[OutputKind]
    stale_paths: list[Path]
    conflicts: list[str]


def raise_for_conflicts(states: Sequence[OutputState]) -> None:
    """Raise `OutputError` if any of `states` has a conflict."""
    conflicts = [conflict for state in states for conflict in state.conflicts]
    if conflicts:
        raise OutputError(
            f"these outputs exist already: {format_truncated_list(conflicts)}; choose another -o, or add --overwrite"
        )
