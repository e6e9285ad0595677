from importlib import resources

import numpy as np
import pytest
import torch
from skimage.feature import hog

from roadseg.data.synthetic import generate_scene
from roadseg.networks import get_stride
from roadseg.networks.logistic import compute_features
from roadseg.overrides import compose_config
from roadseg.prediction.metadata import ModelMetadata
from roadseg.training.components import build_network
from roadseg.training.export import convert_to_input, export_network, open_exported_model

MODEL_FILES = sorted(path.name for path in (resources.files("roadseg.conf") / "model").iterdir())
NETWORK_OVERRIDES = [
    *([f"model={name.removesuffix('.yaml')}"] for name in MODEL_FILES),
    ["model=segnet_gate", "experiment=paper"],
    ["model.widths=[8,8,8,8]", "model.depth=[1,2,0,1]"],
]


def create_network(*overrides):
    torch.manual_seed(0)
    return build_network(compose_config(overrides).model.network_spec)


def create_input(image):
    return convert_to_input(torch.tensor(image)[None])


@pytest.mark.parametrize("overrides", NETWORK_OVERRIDES, ids=" ".join)
def test_exported_model_agrees_with_the_network(overrides):
    network = create_network(*overrides)
    network(create_input(generate_scene(0, 128, 128)[0]))  # changes batch norm's running statistics
    model = open_exported_model(export_network(network, ModelMetadata(1, get_stride(network))), "model")
    for shape in [(96, 160), (224, 64), (32, 32)]:
        image = generate_scene(1, *shape)[0]
        logits = network(create_input(image))
        assert logits.shape == (1, 1, *shape)
        np.testing.assert_allclose(model.predict(image), logits.sigmoid()[0, 0].detach(), atol=1e-3)
    assert model.predict(image[:1, :3]).shape == (1, 3)


def test_baseline_features_are_the_papers():
    image = generate_scene(3, 64, 88)[0]
    image[:16, :16] = 77
    patches = (image / 255).reshape(8, 8, 11, 8, 3)
    histograms = hog(image, 8, (8, 8), (1, 1), "L2", feature_vector=False, channel_axis=-1)[:, :, 0, 0]
    expected = np.dstack([patches.mean((1, 3)), patches.var((1, 3)), histograms])
    np.testing.assert_allclose(compute_features(create_input(image))[0].permute(1, 2, 0), expected, atol=1e-4)


@pytest.mark.parametrize(("gate_logit", "equivalent_model"), [(-40, "segnet"), (40, "segnet_connected")])
def test_saturated_gates_equal_absent_or_plain_skips(gate_logit, equivalent_model):
    image, gated = torch.rand(2, 3, 64, 96), create_network("model=segnet_gate")
    torch.nn.init.constant_(gated.skips.gates, gate_logit)
    torch.testing.assert_close(gated(image), create_network(f"model={equivalent_model}")(image))


def test_paper_network_has_the_published_parameter_count():
    network = create_network("experiment=paper", "model=segnet_gate")
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(460_000, rel=0.01)
