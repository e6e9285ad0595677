"""Loading models, the Python API, and the choice of device."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import load_image, save_image, write_model

import roadseg
from roadseg.errors import ConfigError, DataError, ModelError
from roadseg.prediction import model as model_module
from roadseg.prediction.model import Model, ModelMetadata
from roadseg.prediction.predictors import CPU_PROVIDER, CUDA_PROVIDER, DeviceMemoryError, import_onnxruntime

NOISE = np.random.default_rng(0).integers(1, 255, (37, 53, 3), np.uint8)
PROPERTIES = ModelMetadata(1, 8).to_properties()
OLD_DRIVER = "CUDA failure 35: CUDA driver version is insufficient for CUDA runtime version"


@pytest.mark.parametrize("tta", [False, True])
def test_predict_returns_float32_probability(tta):
    probability = roadseg.load_model(write_model("m.onnx")).predict(NOISE[::-1], tta=tta)
    assert probability.dtype == np.float32
    np.testing.assert_allclose(probability, NOISE[::-1, :, 0] / 255, atol=1e-5)


@pytest.mark.parametrize("image", [NOISE / 255, NOISE[..., 0], NOISE[:0], NOISE.transpose(2, 0, 1)])
def test_predict_rejects_other_arrays(image):
    with pytest.raises(DataError):
        Model(write_model("m.onnx")).predict(image)


@pytest.mark.parametrize(
    "properties",
    [
        {},
        PROPERTIES | {"roadseg_format_version": "2"},
        PROPERTIES | {"scale": "1e9"},
        PROPERTIES | {"stride": '"${oc.env:HOME}"'},
        {"roadseg_format_version": "1"},
    ],
)
def test_invalid_metadata_is_rejected(properties):
    with pytest.raises(ModelError):
        Model(write_model("m.onnx", metadata=properties))


def test_file_that_is_not_onnx_is_rejected():
    Path("m.onnx").write_text("text")
    with pytest.raises(ModelError):
        Model("m.onnx")


def test_unknown_device_is_rejected():
    with pytest.raises(ConfigError):
        Model(write_model("m.onnx"), device="gpu")


def test_model_is_picklable():
    model = Model(write_model("m.onnx", reach=1))
    np.testing.assert_equal(pickle.loads(pickle.dumps(model)).predict(NOISE), model.predict(NOISE))


@pytest.fixture
def cuda(monkeypatch):
    """Replace ONNX Runtime's session class with one that claims to run on CUDA, and fails as its attributes say."""
    onnxruntime = import_onnxruntime()

    class MockSession(onnxruntime.InferenceSession):
        creation_error = run_error = None
        has_libraries = True
        max_pixel_count = np.inf
        batch_shapes = []  # noqa: RUF012

        def __init__(self, content, options, providers, **keywords):
            self.on_cuda = providers != [CPU_PROVIDER] and self.has_libraries
            if self.on_cuda and self.creation_error:
                raise RuntimeError(self.creation_error)
            super().__init__(content, options, [CPU_PROVIDER], **keywords)

        def get_providers(self):
            return [CUDA_PROVIDER, CPU_PROVIDER] if self.on_cuda else [CPU_PROVIDER]

        def run(self, output_names, inputs):
            if self.on_cuda:
                self.batch_shapes.append(inputs["image"].shape)
                if self.run_error:
                    raise RuntimeError(self.run_error)
                if inputs["image"][..., 0].size > self.max_pixel_count:
                    raise RuntimeError("Failed to allocate memory for requested buffer of size 1073741824")
            return super().run(output_names, inputs)

    monkeypatch.setattr(onnxruntime, "InferenceSession", MockSession)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA_PROVIDER, CPU_PROVIDER])
    monkeypatch.setattr(
        onnxruntime, "preload_dlls", lambda: MockSession.has_libraries or print("Failed to load libcudnn")
    )
    monkeypatch.setattr("roadseg.prediction.predictors.MAX_TILE_PX", 384)
    monkeypatch.setattr("roadseg.prediction.predictors.CUDA_BATCH_PIXELS", 4 * 384**2)
    return MockSession


@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [
        ("creation_error", f"cuda_call.cc:129 CudaCall(ERRTYPE, const char*)\n{OLD_DRIVER} ; GPU=0", OLD_DRIVER),
        ("run_error", "no kernel image is available for execution on the device", "no kernel image"),
        ("has_libraries", False, "libcudnn"),
    ],
)
def test_unusable_gpu_falls_back_to_the_cpu_with_one_line(cuda, predict, attribute, value, reason):
    setattr(cuda, attribute, value)
    text = predict(save_image(Path("a.png"), NOISE))
    (warning,) = (line for line in text.splitlines() if reason in line)
    assert warning.startswith("warning: predicting on the CPU")
    np.testing.assert_equal(load_image("out/a_mask.png") > 0, NOISE[..., 0] > 127)


def test_cpu_device_never_tries_cuda(cuda):
    assert not Model(write_model("m.onnx"), device="cpu").uses_cuda
    assert not cuda.batch_shapes


@pytest.mark.parametrize(("has_libraries", "expected_stride"), [(True, 16), (False, 8)])
def test_ready_model_is_the_float_file_only_on_cuda(cuda, monkeypatch, has_libraries, expected_stride):
    cuda.has_libraries = has_libraries
    monkeypatch.setattr(model_module, "READY_MODEL", write_model(Path("ready.onnx")))
    monkeypatch.setattr(model_module, "READY_FLOAT_MODEL", write_model(Path("ready_float.onnx"), stride=16))
    assert Model("ready.onnx").metadata.stride == expected_stride


def test_cuda_batches_of_a_scene_have_one_shape(cuda, monkeypatch):
    monkeypatch.setattr("roadseg.prediction.executors.MAX_WORKER_COUNT", 1)
    image = np.tile(NOISE, (19, 13, 1))
    model = Model(write_model("m.onnx"))
    cuda.batch_shapes.clear()
    np.testing.assert_allclose(model.predict(image), image[..., 0] / 255, atol=1e-5)
    assert cuda.batch_shapes == [(4, 384, 440, 3)] * 3  # nine tiles, so the last batch is padded


def test_batch_that_exceeds_gpu_memory_is_split(cuda):
    cuda.max_pixel_count = 500**2
    image = np.tile(NOISE, (19, 13, 1))
    np.testing.assert_allclose(Model(write_model("m.onnx")).predict(image), image[..., 0] / 255, atol=1e-5)


def test_tile_that_exceeds_gpu_memory_is_an_error(cuda):
    cuda.max_pixel_count = 100**2
    with pytest.raises(DeviceMemoryError, match="CUDA_VISIBLE_DEVICES"):
        Model(write_model("m.onnx")).predict(np.tile(NOISE, (4, 4, 1)))
