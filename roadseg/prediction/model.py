"""Loading a model file, and predicting arrays with it."""

import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Generator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rasterio.windows import Window

from roadseg import READY_MODEL
from roadseg.errors import ConfigError, DataError, ModelError
from roadseg.geo.grid import validate_pixel_size
from roadseg.geo.reader import RasterReader
from roadseg.geo.resampling import Resampler
from roadseg.parallel import Result
from roadseg.prediction.metadata import ModelMetadata
from roadseg.prediction.predictors import (
    AugmentedPredictor,
    OnnxPredictor,
    Predictor,
    create_cuda_predictor,
    is_cuda_build,
)
from roadseg.prediction.tiling import Block, assemble_window, map_blocks

__all__ = ["Model", "ModelMetadata"]

logger = logging.getLogger(__name__)

DEVICES = ("auto", "cpu")
MODEL_FILE_NAME = "model.onnx"
READY_FLOAT_MODEL = READY_MODEL.with_name("ready_float.onnx")  # int8 operators are slow on CUDA
MAX_FILE_BYTES = 2**31  # the limit of Protocol Buffers
MAX_PIXEL_SIZE_RATIO = 10.01  # of the scene's pixels to the model's, with a tolerance for projections
MAX_DOWNSAMPLING_FACTOR = 100
CUDA_INSTALL_COMMAND = "pip uninstall onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]'"


class MemberGroup(NamedTuple):
    """Networks that take the same tiles of a scene, and their fraction of the model's probability."""

    resampler: Resampler
    predictor: Predictor
    weight: float


class Model:
    """A trained road model. Several threads may use it at once, and pickling it includes the model file.

    Args:
        source: A run directory, a `.onnx` file, `runs:/ID`, `runs:/ID/ARTIFACT.onnx` or `models:/NAME@ALIAS`.
        name: The name of the model in error messages. By default, `source`.
        device: "auto" uses CUDA if it works, and otherwise the CPU. "cpu" never tries CUDA.

    Attributes:
        metadata: The metadata of the model file.
        digest: The SHA-256 digest of the model file.
        uses_cuda: Whether inference runs on a GPU.

    Raises:
        ConfigError: `device` is unknown.
        ModelError: `source` is missing, corrupt or not a roadseg model.
        TrackingError: The MLflow run or its artifact does not exist.
    """

    def __init__(self, source: str | os.PathLike[str], name: str | None = None, device: str = "auto") -> None:
        if device not in DEVICES:
            raise ConfigError(f"device is {device!r}; expected one of {', '.join(DEVICES)}")
        source = os.fspath(source)
        is_ready_model = Path(source).resolve() == READY_MODEL.resolve()
        self._load(read_model_file(source), name or source, device, is_ready_model)

    def _load(self, content: bytes, name: str, device: str, is_ready_model: bool = False) -> None:
        try_cuda = device == "auto" and is_cuda_build()
        self._predictor, content = _load_predictor(content, name, try_cuda, is_ready_model)
        self._state = (content, name, device)
        self.name = name
        self.metadata = self._predictor.metadata
        self.digest = hashlib.sha256(content).hexdigest()
        self.uses_cuda = self._predictor.uses_cuda

    def __getstate__(self) -> tuple[bytes, str, str]:
        return self._state  # another machine may lack the source, and an alias may move

    def __setstate__(self, state: tuple[bytes, str, str]) -> None:
        self._load(*state)

    @property
    def device(self) -> str:
        """A description of the device for the user."""
        if self.uses_cuda:
            return "CUDA"
        if shutil.which("nvidia-smi") and not is_cuda_build():
            return f"the CPU (to use this machine's GPU: {CUDA_INSTALL_COMMAND})"
        return "the CPU"

    def predict(self, image: np.ndarray, pixel_size_m: float | None = None, tta: bool = False) -> np.ndarray:
        """Predict an image of any size.

        Args:
            image: (H, W, 3) uint8 RGB.
            pixel_size_m: The pixel size of `image`. By default, it is taken to be the model's.
            tta: Whether to average over the eight flips and rotations.

        Returns:
            The (H, W) float32 road probability.

        Raises:
            ConfigError: `pixel_size_m` is not positive.
            DataError: `image` has another shape or data type, or its pixel size is too far from the model's.
            ModelError: Inference failed.
        """
        image = np.asarray(image)
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
            raise DataError(f"the image is {image.dtype} {image.shape}; expected uint8 RGB of shape (height, width, 3)")
        validate_pixel_size(pixel_size_m)
        with RasterReader.from_array(image) as scene:
            return self.predict_window(scene, scene.window, pixel_size_m, tta)

    def predict_window(
        self, scene: RasterReader, window: Window, pixel_size_m: float | None = None, tta: bool = False
    ) -> np.ndarray:
        """Return the probability of `window` as a prediction of all of `scene` has it. Otherwise like `predict`."""
        return assemble_window(scene, window, self.create_resampler(scene, pixel_size_m), self.get_predictor(tta))

    def map_blocks(
        self, function: Callable[[Block], Result], scene: RasterReader, pixel_size_m: float | None, tta: bool
    ) -> Generator[Result, None, None]:
        """Predict `scene`, and yield `function(block)` for blocks that partition it. Several threads call it."""
        resampler = self.create_resampler(scene, pixel_size_m)
        return map_blocks(function, scene, scene.window, resampler, self.get_predictor(tta))

    def group_members(self, scene: RasterReader, pixel_size_m: float | None, tta: bool) -> list[MemberGroup]:
        """Return a group for each way in which the model cuts `scene` into tiles. Only an ensemble has several."""
        return [MemberGroup(self.create_resampler(scene, pixel_size_m), self.get_predictor(tta), 1)]

    def predict_tile(self, tile: np.ndarray, tta: bool = False) -> np.ndarray:
        """Return the (H, W) probability of one (H, W, 3) uint8 tile of working pixels, without resampling."""
        return self.get_predictor(tta).predict_tiles([tile])[0]

    def get_predictor(self, tta: bool = False) -> Predictor:
        """Return the predictor of tiles, with test-time augmentation if `tta` is True."""
        return AugmentedPredictor(self._predictor) if tta else self._predictor

    def create_resampler(self, scene: RasterReader, pixel_size_m: float | None) -> Resampler:
        """Return the resampler from `scene` to the model's working pixels.

        Args:
            scene: The scene to predict.
            pixel_size_m: The pixel size to assume if `scene` has no georeferencing.

        Raises:
            DataError: The scene's pixel size is too far from the model's.
        """
        scene_size_m = scene.pixel_size_m
        if not scene_size_m and pixel_size_m:
            scene_size_m = (pixel_size_m, pixel_size_m)
        model_size_m = self.metadata.pixel_size_m
        if scene_size_m and model_size_m:
            sizes = f"{scene.name} has {max(scene_size_m):.3g} m pixels and the model has {model_size_m:.3g} m"
            if max(scene_size_m) > MAX_PIXEL_SIZE_RATIO * model_size_m:
                raise DataError(f"{sizes}: over ten times coarser; use finer imagery, or train a model on this imagery")
            if model_size_m / self.metadata.scale > MAX_DOWNSAMPLING_FACTOR * min(scene_size_m):
                raise DataError(f"{sizes}: far too fine; check its georeferencing, or that its pixel size is in meters")
        return Resampler.from_scale(self.metadata.scale, scene_size_m, model_size_m)


def _load_predictor(content: bytes, name: str, try_cuda: bool, is_ready_model: bool) -> tuple[OnnxPredictor, bytes]:
    """Return the predictor, and the content of the model file that it runs."""
    if not try_cuda:
        return OnnxPredictor(content, name), content
    cuda_content = READY_FLOAT_MODEL.read_bytes() if is_ready_model and READY_FLOAT_MODEL.exists() else content
    try:
        return create_cuda_predictor(cuda_content, name), cuda_content
    except ModelError as cuda_error:
        predictor = OnnxPredictor(content, name)  # raises if the file is at fault, and not the GPU
        logger.warning("predicting on the CPU, because the GPU is unusable: %s", cuda_error)
        return predictor, content


def read_model_file(source: str) -> bytes:
    """Return the content of the model file that `source` names. `Model` documents the forms and the errors."""
    if source.startswith(("runs:/", "models:/")):
        from roadseg.tracking.client import download_model

        with tempfile.TemporaryDirectory() as directory:
            return read_model_file(str(download_model(source, directory)))
    path = Path(source).expanduser()
    if (path / "config.yaml").is_file() and not (path / MODEL_FILE_NAME).exists():
        raise ModelError(f"{source} has no {MODEL_FILE_NAME} yet; finish the run with roadseg train resume={source}")
    if path.is_dir():
        path /= MODEL_FILE_NAME
    if not path.is_file():
        raise ModelError(f"{path} does not exist; the model must be a run directory, a .onnx file or an MLflow URI")
    if path.stat().st_size >= MAX_FILE_BYTES:
        raise ModelError(f"{path} exceeds ONNX's limit of 2 GB; use a run directory or its {MODEL_FILE_NAME}")
    return path.read_bytes()
