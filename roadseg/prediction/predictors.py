"""Predictors, which map tiles of working pixels to road probability."""

import io
import logging
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from math import ceil
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from roadseg.errors import ModelError
from roadseg.geo.resampling import pad_to_multiple
from roadseg.parallel import count_available_cpus
from roadseg.prediction.metadata import ModelMetadata
from roadseg.telemetry import disable_telemetry

logger = logging.getLogger(__name__)

MAX_TILE_PX = 1024
MAX_LIGHTWEIGHT_TILE_PX = 2560
CUDA_BATCH_PIXELS = 2**22  # enough to saturate a GPU; a larger batch would only need more memory
CPUS_PER_CONCURRENT_RUN = 2
PROBE_TILE_STRIDES = 8
CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC"}  # the default benchmarks every algorithm for each new shape
OUT_OF_MEMORY_MESSAGES = ("out of memory", "failed to allocate memory", "alloc_failed", "bad_alloc")
MAX_REASON_LENGTH = 300


class Predictor(Protocol):
    """What tiling needs from a network."""

    @property
    def stride(self) -> int:
        """The downsampling factor of the network. Tiles start on multiples of it."""

    @property
    def max_tile_px(self) -> int:
        """The approximate upper limit of the side of a tile."""

    @property
    def crs_aligned(self) -> bool:
        """Whether the tiles of a georeferenced scene lie on a grid that is fixed to its CRS."""

    @property
    def batch_size(self) -> int:
        """The number of tiles to pass to `predict_tiles` at once."""

    def predict_tiles(self, tiles: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Map (H, W, 3) uint8 tiles to writable (H, W) float32 probabilities. Several threads call it at once.

        The tiles of one call have the same shape after padding to a multiple of `stride`.
        """


class DeviceMemoryError(ModelError):
    """Inference needs more memory than the device has available."""


@dataclass(frozen=True)
class FunctionPredictor:
    """Adapts a function of one tile to `Predictor`."""

    predict_tile: Callable[[np.ndarray], np.ndarray]
    stride: int
    max_tile_px: int = MAX_TILE_PX
    batch_size: int = 1
    crs_aligned: bool = False

    def predict_tiles(self, tiles: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Apply the function to each of `tiles`."""
        return [self.predict_tile(tile) for tile in tiles]


class AugmentedPredictor:
    """Test-time augmentation: averages a predictor over the eight flips and rotations of each tile."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self.stride = predictor.stride
        self.max_tile_px = predictor.max_tile_px
        self.crs_aligned = predictor.crs_aligned
        self.batch_size = predictor.batch_size

    def predict_tiles(self, tiles: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the mean probability of each of `tiles`."""
        padded_tiles = [pad_to_multiple(tile, self.stride, self.stride) for tile in tiles]
        totals = [np.zeros(tile.shape[:2], np.float32) for tile in padded_tiles]
        # Rotations that keep the shape come first, because a change of shape is slow on CUDA.
        transforms = [(turn_count, row_step) for turn_count in (0, 2, 1, 3) for row_step in (1, -1)]
        for turn_count, row_step in transforms:
            transformed = [np.ascontiguousarray(np.rot90(tile[::row_step], turn_count)) for tile in padded_tiles]
            for total, probability in zip(totals, self._predictor.predict_tiles(transformed), strict=True):
                total += np.rot90(probability, -turn_count)[::row_step]
        return [_crop_like(total, tile) / len(transforms) for total, tile in zip(totals, tiles, strict=True)]


class EnsemblePredictor:
    """Averages predictors that take the same working pixels."""

    def __init__(self, members: Sequence[Predictor]) -> None:
        self.members = members
        self.stride = math.lcm(*(member.stride for member in members))
        self.max_tile_px = min(member.max_tile_px for member in members)
        self.crs_aligned = all(member.crs_aligned for member in members)
        self.batch_size = min(member.batch_size for member in members)

    def predict_tiles(self, tiles: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the mean probability of each of `tiles`."""
        totals = [np.zeros(tile.shape[:2], np.float32) for tile in tiles]
        for member in self.members:
            for total, probability in zip(totals, member.predict_tiles(tiles), strict=True):
                total += probability
        return [total / len(self.members) for total in totals]


class OnnxPredictor:
    """Runs a model file in ONNX Runtime.

    Args:
        content: The model file. As bytes it has no directory, so it cannot load external data.
        name: The name of the model in error messages.
        provider: `CPU_PROVIDER` or `CUDA_PROVIDER`.

    Attributes:
        metadata: The metadata of the model file.
        uses_cuda: False also if ONNX Runtime could not load the CUDA provider.

    Raises:
        ModelError: `content` is not a roadseg model, or the provider cannot be initialized.
    """

    def __init__(self, content: bytes, name: str, provider: str = CPU_PROVIDER) -> None:
        self._name = name
        self._session = _create_session(content, name, provider)
        self.metadata = ModelMetadata.from_properties(self._session.get_modelmeta().custom_metadata_map, name)
        self.uses_cuda = CUDA_PROVIDER in self._session.get_providers()
        self.stride = self.metadata.stride
        self.crs_aligned = self.metadata.crs_aligned
        self.max_tile_px = MAX_LIGHTWEIGHT_TILE_PX if self.metadata.lightweight else MAX_TILE_PX
        self.batch_size = ceil(CUDA_BATCH_PIXELS / self.max_tile_px**2) if self.uses_cuda else 1
        # Concurrent runs keep the CPUs busy during single-threaded operators, but each needs its own activations.
        max_run_count = 1
        if self.metadata.lightweight and not self.uses_cuda:
            max_run_count = ceil(count_available_cpus() / CPUS_PER_CONCURRENT_RUN)
        self._run_slots = threading.Semaphore(max_run_count)
        self._last_batch_shape: tuple[int, ...] = (0,)

    def predict_tiles(self, tiles: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the road probability of each of `tiles`.

        Raises:
            ModelError: Inference failed. `DeviceMemoryError` if the cause is a lack of memory.
        """
        # In a tile of one color, a network sees only its own zero padding, and may classify that edge as a road.
        indices = [index for index, tile in enumerate(tiles) if not _is_uniform(tile)]
        padded_tiles = [pad_to_multiple(tiles[index], self.stride, self.stride) for index in indices]
        probabilities = dict(zip(indices, self._run_batch(padded_tiles), strict=True))
        return [
            _crop_like(probabilities[index], tile) if index in probabilities else np.zeros(tile.shape[:2], np.float32)
            for index, tile in enumerate(tiles)
        ]

    def _run_batch(self, tiles: list[np.ndarray]) -> list[np.ndarray]:
        if not tiles:
            return []
        if self.batch_size == 1:
            return [self._run_session(np.ascontiguousarray(tile)[None])[0] for tile in tiles]
        # cuDNN plans every convolution again when the shape changes, so a short batch repeats its last tile.
        last_tile_count, *last_tile_shape = self._last_batch_shape
        repeat_count = last_tile_count - len(tiles) if tuple(last_tile_shape) == tiles[0].shape else 0
        batch = np.stack(tiles + tiles[-1:] * repeat_count)
        self._last_batch_shape = batch.shape
        try:
            return list(self._run_session(batch)[: len(tiles)])
        except DeviceMemoryError:
            self.batch_size = 1
            return self._run_batch(tiles)

    def _run_session(self, batch: np.ndarray) -> np.ndarray:
        try:
            with self._run_slots:
                (probability,) = self._session.run(["probability"], {"image": batch})
            return np.asarray(probability, np.float32).reshape(batch.shape[:3])
        except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
            reason = _summarize_error(error)
            if not any(message in str(error).lower() for message in OUT_OF_MEMORY_MESSAGES):
                raise ModelError(f"{self._name} failed on a batch of shape {batch.shape} ({reason})") from error
            problem = f"{self._name} needs more memory for a tile of {batch.shape[2]}x{batch.shape[1]} pixels"
            if self.uses_cuda:
                raise DeviceMemoryError(
                    f"the GPU is out of memory: {problem}; stop other GPU processes, or predict on the CPU by setting "
                    f"CUDA_VISIBLE_DEVICES=-1 ({reason})"
                ) from error
            raise DeviceMemoryError(f"out of memory: {problem}; stop other processes ({reason})") from error


def import_onnxruntime() -> ModuleType:
    """Import ONNX Runtime with its telemetry disabled."""
    disable_telemetry()
    import onnxruntime

    return onnxruntime


def is_cuda_build() -> bool:
    """Return whether the installed ONNX Runtime has the CUDA provider."""
    return CUDA_PROVIDER in import_onnxruntime().get_available_providers()


def create_cuda_predictor(content: bytes, name: str) -> OnnxPredictor:
    """Create a predictor on CUDA, and verify that it can run a tile.

    Raises:
        ModelError: The GPU is unusable. The message is the reason, in one line.
    """
    with redirect_stdout(io.StringIO()) as preload_output:  # it prints the libraries that it cannot load
        import_onnxruntime().preload_dlls()
    try:
        predictor = OnnxPredictor(content, name, CUDA_PROVIDER)
        if predictor.uses_cuda:
            side_px = PROBE_TILE_STRIDES * predictor.stride
            predictor.predict_tiles([np.random.default_rng(0).integers(0, 256, (side_px, side_px, 3), np.uint8)])
            return predictor
    except ModelError as error:
        raise ModelError(_summarize_error(error.__cause__ or error)) from error
    first_message = preload_output.getvalue().strip().partition("\n")[0]
    raise ModelError(first_message or "ONNX Runtime cannot load its CUDA provider, or the CUDA and cuDNN libraries")


def _create_session(content: bytes, name: str, provider: str) -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # fatal only, since errors also arrive as exceptions
    options.enable_mem_pattern = False  # it would keep an allocation plan for every tile shape
    options.intra_op_num_threads = count_available_cpus()  # the default ignores CPU affinity
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # reading and writing need idle CPUs
    providers = [(CUDA_PROVIDER, CUDA_OPTIONS), CPU_PROVIDER] if provider == CUDA_PROVIDER else [CPU_PROVIDER]
    try:
        return onnxruntime.InferenceSession(content, options, providers, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
        raise ModelError(
            f"{name} is not a usable ONNX file; use a run directory or its model.onnx ({_summarize_error(error)})"
        ) from error


def _summarize_error(error: BaseException) -> str:
    """Shorten ONNX Runtime's message to one line. The cause of a CUDA error follows long C++ signatures."""
    text = " ".join(str(error).split())
    for marker in ("CUDA failure", "CUDNN failure", "CUBLAS failure", "Failed to allocate"):
        if marker in text:
            text = text[text.index(marker) :].partition(" ;")[0]
    return text[:MAX_REASON_LENGTH]


def _is_uniform(tile: np.ndarray) -> bool:
    if tile.shape[:2] == (1, 1):
        return False
    first_row = tile[0]  # rules out most tiles quickly
    return bool((first_row == first_row[0]).all() and (tile == first_row).all())


def _crop_like(probability: np.ndarray, tile: np.ndarray) -> np.ndarray:
    return probability[: tile.shape[0], : tile.shape[1]]
