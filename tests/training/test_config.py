import subprocess
import sys

import pytest

from roadseg.config import parse_config
from roadseg.overrides import compose_config, compose_values


def get_sizes(overrides, device_type):
    config = parse_config(compose_values(overrides)[0], device_type)
    return config.trainer.batch_size, config.augment.crop_px


def test_auto_values_depend_on_the_device():
    cpu_sizes, cuda_sizes = get_sizes([], "cpu"), get_sizes([], "cuda")
    assert cpu_sizes == (8, 160)
    assert min(cuda_sizes[0] - 8, cuda_sizes[1] - 160) > 0


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [(["trainer.batch_size=8", "augment.crop_px=160"], (8, 160)), (["experiment=paper"], (50, 224))],
)
def test_given_values_hold_on_a_gpu(overrides, expected):
    assert get_sizes(overrides, "cuda") == expected


@pytest.mark.parametrize("key", ["road_value", "ignore_value"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,255", [1, 255]),
        ("[-1, #ff0000]", [-1, "#ff0000"]),
        ("Straße, voie d'accès (privée)", ["Straße", "voie d'accès (privée)"]),
        ("'a,b',2", ["a,b", 2]),
    ],
)
def test_label_values_need_no_brackets_or_quotes(key, text, expected):
    assert getattr(compose_config([f"data.{key}={text}"]).data, key) == expected


@pytest.mark.slow
def test_import_changes_no_process_wide_state():
    program = """
import logging, os, signal
state = lambda: (dict(os.environ), logging.getLogger("urllib3").level, signal.getsignal(signal.SIGTERM))
import cv2, rasterio, scipy.ndimage
before = state()
import roadseg.training.api, roadseg.cli.main
roadseg.evaluate, roadseg.vectorize
print(state() == before)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"
