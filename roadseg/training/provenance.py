"""What a model file stores for fine-tuning: its network's settings, and fingerprints of its training images."""

import base64
import json
from dataclasses import dataclass
from typing import Self

import onnx

from roadseg.config import ComponentSpec
from roadseg.errors import ModelError

NETWORK_KEY = "network"
FINGERPRINTS_KEY = "training_fingerprints"


@dataclass(frozen=True)
class Provenance:
    """The origin of a model's weights.

    Attributes:
        network_spec: The network's target and constructor arguments.
        fingerprints: The result of `serialize_fingerprints` for every image that the weights have been trained on.
    """

    network_spec: ComponentSpec
    fingerprints: bytes

    @classmethod
    def from_model(cls, model: onnx.ModelProto, name: str) -> Self | None:
        """Read the provenance of the model called `name`, or return None if release 0.1 wrote it.

        Raises:
            ModelError: The properties are corrupt.
        """
        properties = get_properties(model)
        if NETWORK_KEY not in properties:
            return None
        try:
            network_spec = json.loads(properties[NETWORK_KEY])
            network_spec["_target_"].split(".")
            return cls(network_spec, base64.b85decode(json.loads(properties[FINGERPRINTS_KEY])))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"{name} has corrupt metadata ({error}); copy or export the file again") from error

    def to_properties(self) -> dict[str, str]:
        """Return the metadata properties to store in an ONNX file."""
        values = {NETWORK_KEY: self.network_spec, FINGERPRINTS_KEY: base64.b85encode(self.fingerprints).decode()}
        return {key: json.dumps(value) for key, value in values.items()}


def get_properties(model: onnx.ModelProto) -> dict[str, str]:
    """Return the metadata of `model`."""
    return {entry.key: entry.value for entry in model.metadata_props}


def set_properties(model: onnx.ModelProto, properties: dict[str, str]) -> None:
    """Add `properties` to the metadata of `model`, replacing those with the same keys."""
    onnx.helper.set_model_props(model, get_properties(model) | properties)
