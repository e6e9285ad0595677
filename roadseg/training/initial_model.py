"""The model that `init=` fine-tunes."""

import logging
from dataclasses import dataclass
from importlib import resources
from pathlib import Path, PurePosixPath
from typing import Any, Self

import onnx
import yaml
from google.protobuf.message import DecodeError

from roadseg.config import CONFIG_MODULE
from roadseg.data.config import DataConfig
from roadseg.data.fingerprints import serialize_fingerprints
from roadseg.errors import ConfigError, ModelError, RoadsegError
from roadseg.prediction.metadata import ModelMetadata
from roadseg.prediction.model import READY_FLOAT_MODEL, read_model_file
from roadseg.tracking.client import create_client, get_tracking_uri, wrap_mlflow_errors
from roadseg.training.data_loading import find_moved_path, find_regions, load_index
from roadseg.training.provenance import Provenance, get_properties, set_properties
from roadseg.training.run_directory import RunDirectory, read_stored_config

logger = logging.getLogger(__name__)

INITIAL_MODEL_NAME = "initial.onnx"  # a run's own copy, so that it resumes without the original
SCALE_KEYS = ("scale", "road_px")


@dataclass(frozen=True)
class InitialModel:
    """A model file with everything that fine-tuning needs.

    Attributes:
        path: Where it was read from, or its URI.
        model: The file's content. Its initializers are the network's parameters, by name.
        metadata: How it reads imagery.
        provenance: Its network and its training images.
    """

    path: Path
    model: onnx.ModelProto
    metadata: ModelMetadata
    provenance: Provenance

    @classmethod
    def from_source(cls, source: str, data_config: DataConfig) -> Self:
        """Load "ready", a run directory, a model file or an MLflow URI, for fine-tuning on the data of `data_config`.

        Raises:
            ModelError: The model is missing or corrupt, or its weights cannot be recovered.
        """
        location = str(READY_FLOAT_MODEL) if source == "ready" else source
        try:
            model = onnx.load_from_string(read_model_file(location))
        except DecodeError as error:
            raise ModelError(f"init={source} is not an ONNX file; give ready, a run directory or its model") from error
        metadata = ModelMetadata.from_properties(get_properties(model), source)
        path = Path(location).expanduser()
        path = path / "model.onnx" if path.is_dir() else path
        provenance = Provenance.from_model(model, source)
        if provenance is None:
            directory = _find_version_1_run(source, path, metadata.source_run)
            model, provenance = _convert_version_1_run(directory, metadata, data_config)
        return cls(path, model, metadata, provenance)

    def apply_to_settings(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return the composed settings `values` with this model's network, and with its bands unless they give some.

        Raises:
            ConfigError: The settings choose another network.
        """
        default_text = (resources.files(CONFIG_MODULE) / "model/fpn.yaml").read_text()
        network_spec = self.provenance.network_spec
        for candidate in (yaml.safe_load(default_text), network_spec):
            if all(candidate.get(key) == value for key, value in values["model"].items() if key not in SCALE_KEYS):
                scale_values = {key: values["model"][key] for key in SCALE_KEYS if key in values["model"]}
                bands = values["data"]["bands"] or self.metadata.bands
                return values | {"model": network_spec | scale_values, "data": values["data"] | {"bands": bands}}
        raise ConfigError(
            f"init={values['init']} brings its own network ({network_spec['_target_']}); "
            "drop model=, experiment= and the model.* settings other than model.scale"
        )


def _find_version_1_run(source: str, model_path: Path, run_id: str) -> Path:
    """Return the run directory of a model file of release 0.1, which has the only unfolded copy of its weights."""
    directory = model_path.parent
    if not model_path.exists() and run_id:  # an MLflow URI
        uri = get_tracking_uri()
        with wrap_mlflow_errors(uri):
            stored_directory = Path(create_client(uri).get_run(run_id).data.tags["run_dir"])
        directory = find_moved_path(stored_directory, Path("runs"))
    has_run_files = all((directory / name).exists() for name in ("best.ckpt", "run.json"))
    if not has_run_files or (RunDirectory.from_path(directory).mlflow_run_id or run_id) != run_id:
        raise ModelError(
            f"init={source} was written by roadseg 0.1, whose model files cannot be trained further, and {directory} "
            "does not hold its best.ckpt; give init= the run's directory"
        )
    return directory


def _convert_version_1_run(
    directory: Path, metadata: ModelMetadata, data_config: DataConfig
) -> tuple[onnx.ModelProto, Provenance]:
    from roadseg.training.export import export_network
    from roadseg.training.module import RoadSegmentationModule

    module = RoadSegmentationModule.load_from_checkpoint(directory / "best.ckpt", map_location="cpu")
    provenance = Provenance(
        read_stored_config(directory).model.network_spec, _recover_fingerprints(directory, data_config)
    )
    model = export_network(module.network, metadata)
    set_properties(model, provenance.to_properties())
    return model, provenance


def _recover_fingerprints(directory: Path, new_data_config: DataConfig) -> bytes:
    """Fingerprint the training images of a run of release 0.1, which stored only their names."""
    names = RunDirectory.from_path(directory).read_json("split.json")["train"]
    config = read_stored_config(directory).data
    root = find_moved_path(Path(config.root), directory) if config.root else directory / "synthetic"
    try:
        original_index = load_index(config.model_copy(update={"root": str(root)}))
    except RoadsegError:
        logger.warning("%s cannot be read, so the images that %s trained on are identified by name", root, directory)
        original_index = load_index(new_data_config)
        name_by_file = {PurePosixPath(record.name).name: record.name for record in original_index.records}
        parts = (PurePosixPath(name).name.partition("#xywh=") for name in names)
        names = [name_by_file[file] + separator + window for file, separator, window in parts if file in name_by_file]
    return serialize_fingerprints(original_index, find_regions(original_index, names))
