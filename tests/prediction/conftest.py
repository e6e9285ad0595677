import pytest
from helpers import write_model


@pytest.fixture
def predict(cli, tmp_path):
    """Run `roadseg predict` into `out`, with a model `m.onnx` whose probability is the red band."""
    write_model(tmp_path / "m.onnx")
    return lambda *arguments, **expected: cli("predict", "-o", "out", "--model", "m.onnx", *arguments, **expected)
