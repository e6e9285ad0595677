import json
from pathlib import Path

import pytest
import torch
from helpers import FAST_TRAIN_OVERRIDES, start_process, wait_for_process
from safetensors.torch import save_file

import roadseg
from roadseg.errors import ModelError
from roadseg.networks.fpn import FPN
from roadseg.training import RoadSegmentationModule

pytestmark = pytest.mark.usefixtures("mlflow", "data")


def write_encoder(architecture):
    """Write a directory that timm loads as it would a model from the hub, and return the model's state."""
    import timm

    model = timm.create_model(architecture)
    Path("encoder").mkdir()
    save_file(model.state_dict(), "encoder/model.safetensors")
    config = {"architecture": architecture, "pretrained_cfg": model.pretrained_cfg}
    Path("encoder/config.json").write_text(json.dumps(config))
    return model.state_dict()


@pytest.mark.parametrize(
    "architecture",
    ["resnet10t", *(pytest.param(name, marks=pytest.mark.slow) for name in ("convnext_atto", "mobilenetv3_small_050"))],
)
def test_encoder_starts_from_its_weights_and_restores_without_them(architecture):
    name, pretrained = next(iter(write_encoder(architecture).items()))
    overrides = ["experiment=best", "model.encoder=local-dir:encoder", *FAST_TRAIN_OVERRIDES]
    assert "f1" in roadseg.train("data.root=data", "run_dir=run", *overrides)
    Path("encoder/model.safetensors").unlink()
    state = RoadSegmentationModule.load_from_checkpoint("run/last.ckpt").state_dict()
    assert 0 < torch.max((state[f"network.pretrained.model.{name}"] - pretrained).abs()) < 0.002


@pytest.mark.parametrize(("name", "message"), [("test_vit", "variable input sizes"), ("resnet81", "cannot be loaded")])
def test_unusable_encoder_is_named(name, message):
    with pytest.raises(ModelError, match=f"model.encoder={name} .*{message}"):
        FPN(encoder=name)


@pytest.mark.slow
def test_failed_download_suggests_the_built_in_encoder(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    exit_code, output = wait_for_process(start_process("train.py", "data.root=data", "experiment=best", env=offline))
    assert exit_code == 1
    assert "model.encoder=null" in output
