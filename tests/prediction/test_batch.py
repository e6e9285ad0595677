"""`roadseg predict` on batches: inputs, existing outputs, failures and the submission file."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
from helpers import UTM, load_image, save_image, start_process, wait_for_process, write_model
from prediction_scenes import IMAGE, ROAD, list_outputs, write_vrt

from roadseg.prediction import batch
from roadseg.prediction.scene import lock_scratch_directory

NOISE = np.random.default_rng(0).integers(1, 255, (600, 700), np.uint8)


def truncate_file(path, fraction):
    os.truncate(path, int(Path(path).stat().st_size * fraction))


def test_every_file_of_a_directory_is_predicted_or_named(predict):
    save_image(Path("in/a.jfif"), IMAGE, format="JPEG", quality=95)
    with rasterio.open("in/b.img", "w", "HFA", 53, 37, 3, dtype="uint8", **UTM) as raster:
        raster.write(IMAGE.transpose(2, 0, 1))
    for name in ("c.ecw", "d.heic", "b.img.aux.xml", "e.tfw"):
        Path("in", name).touch()
    text = predict("in")
    assert list_outputs() == ["a_mask.png", "b_mask.tif"]
    np.testing.assert_equal(load_image("out/b_mask.tif"), ROAD * 255)
    assert "in/c.ecw, in/d.heic\n" in text


def test_unreadable_images_do_not_stop_the_batch(predict):
    save_image(Path("in/good.png"), IMAGE)
    truncate_file(save_image(Path("in/truncated.png"), NOISE), 0.5)
    Path("in/empty.tif").touch()
    assert "empty.tif" in predict("in", fails="truncated.png cannot be read")
    assert os.listdir("out") == ["good_mask.png"]


def test_second_run_writes_only_missing_outputs(predict):
    predict(save_image(Path("a.png"), IMAGE))
    modification_time_ns = Path("out/a_mask.png").stat().st_mtime_ns
    assert "skipped 1" in predict("a.png")
    predict("a.png", "--overlay")
    assert list_outputs() == ["a_mask.png", "a_overlay.png"]
    assert Path("out/a_mask.png").stat().st_mtime_ns == modification_time_ns


@pytest.mark.parametrize("name", ["a_mask.png", "a_mask.tif", "a_overlay.tif", "a_roads.geojson"])
def test_truncated_output_is_written_again(predict, name):
    arguments = (Path("a.png" if name.endswith(".png") else "a.tif"), "--overlay", "--graph")
    save_image(arguments[0], np.tile(IMAGE, (4, 4, 1)))
    predict(*arguments)
    path = Path("out", name)
    content = path.read_bytes()
    path.write_bytes(content[:-30])
    predict(*arguments)
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("change", "arguments", "reason"),
    [
        (lambda: None, ["--tta"], "other options"),
        (lambda: write_model("m.onnx", reach=1), [], "another model"),
        (lambda: save_image(Path("a.png"), IMAGE[1:]), [], "an input that has changed"),
        (lambda: save_image(Path("out/a_mask.png"), IMAGE), [], "not written by roadseg"),
    ],
)
def test_different_output_is_replaced_only_with_overwrite(predict, change, arguments, reason):
    predict(save_image(Path("a.png"), IMAGE))
    change()
    content = Path("out/a_mask.png").read_bytes()
    predict("a.png", *arguments, fails=reason)
    assert Path("out/a_mask.png").read_bytes() == content
    predict("a.png", *arguments, "--overwrite")
    assert Path("out/a_mask.png").read_bytes() != content


def test_change_in_a_nested_vrt_source_is_detected(predict):
    save_image(Path("a.tif"), IMAGE)
    write_vrt("inner.vrt", "a.tif")
    predict(write_vrt("outer.vrt", "inner.vrt"))
    np.testing.assert_equal(load_image("out/outer_mask.tif"), ROAD * 255)
    save_image(Path("a.tif"), IMAGE[::-1], compress="deflate")
    predict("outer.vrt", fails="an input that has changed")


def test_replacing_a_mask_deletes_only_our_stale_outputs(predict):
    predict(save_image(Path("a.png"), IMAGE), "--overlay", "--graph", "--no-bridge")
    save_image(Path("out/a_probability.png"), IMAGE)
    predict("a.png", "--overwrite")
    assert len(list_outputs()) == 4
    write_model("m.onnx", reach=1)
    predict("a.png", "--overwrite")
    assert list_outputs() == ["a_mask.png", "a_probability.png"]


def test_new_mask_is_not_written_beside_a_stale_graph(predict):
    predict(save_image(Path("a.png"), IMAGE), "--graph")
    Path("out/a_mask.png").unlink()
    write_model("m.onnx", reach=1)
    predict("a.png", fails="a_roads.geojson")
    assert list_outputs() == ["a_roads.geojson"]


def test_input_is_never_replaced(predict):
    inputs = save_image(Path("a.png"), IMAGE), save_image(Path("out/a_mask.png"), IMAGE)
    predict(*inputs, "--overwrite", fails="is an input")
    np.testing.assert_equal(load_image("out/a_mask.png"), IMAGE)


def test_colliding_output_names_fail_before_any_write(predict):
    predict(save_image(Path("x/a.png"), IMAGE), save_image(Path("y/A.jpg"), IMAGE), fails="would both be written")
    assert not Path("out").exists()


def test_missing_input_is_an_error(predict):
    predict("missing", fails="missing does not exist")


@pytest.mark.parametrize("output_directory", ["in/out", "in"])
def test_outputs_are_not_read_as_inputs(predict, output_directory):
    save_image(Path("in/a.png"), IMAGE)
    for _ in range(2):
        predict("in", "-o", output_directory)
    assert len(list_outputs("in")) == 2


def test_output_locked_by_another_run_is_not_touched(predict):
    save_image(Path("a.png"), IMAGE)
    with lock_scratch_directory(Path("out/a_mask.png")) as directory:
        (directory / "mask.png").write_text("theirs")
        predict("a.png", fails="another run")
        assert (directory / "mask.png").read_text() == "theirs"


def test_output_written_by_another_run_after_planning_is_kept(predict, monkeypatch):
    predict_scene = batch.predict_scene

    def predict_after_other_run(*arguments):
        Path("out/a_mask.png").write_text("theirs")
        return predict_scene(*arguments)

    monkeypatch.setattr(batch, "predict_scene", predict_after_other_run)
    predict(save_image(Path("a.png"), IMAGE), fails="exist already")
    assert Path("out/a_mask.png").read_text() == "theirs"


def test_files_of_a_killed_run_are_removed(predict):
    Path("out/.a_mask.png.partial").mkdir(parents=True)
    Path("out/.a_mask.png.partial/mask.png").write_text("incomplete")
    predict(save_image(Path("a.png"), IMAGE))
    assert os.listdir("out") == ["a_mask.png"]


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("fraction", [0.02, 0.5, 0.97])
def test_full_disk_leaves_no_output(predict, name, fraction):
    predict(save_image(Path(name), NOISE), "-o", "reference")
    max_bytes = int(fraction * next(Path("reference").iterdir()).stat().st_size)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        predict(name, fails="could not be written")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not os.listdir("out")


def save_numbered_images():
    for number in (10, 2):
        save_image(Path(f"in2024/test_{number}/test_{number}.png"), IMAGE)


def test_submission_rows_are_ordered_by_image_column_and_row(predict):
    save_numbered_images()
    predict("in2024", "--submission", "s.csv")
    rows = [f"{n:03}_{x}_{y},{int(x == 16 or y == 32)}" for n in (2, 10) for x in (0, 16, 32, 48) for y in (0, 16, 32)]
    assert Path("s.csv").read_text().splitlines() == ["id,prediction", *rows]


def test_submission_is_not_replaced_by_other_rows(predict):
    save_numbered_images()
    for _ in range(2):
        predict("in2024", "--submission", "s.csv")
    predict("in2024/test_2/test_2.png", "-o", "out/test_2", "--submission", "s.csv", fails="s.csv exists already")


def test_submission_rejects_a_repeated_image_number(predict):
    save_numbered_images()
    save_image(Path("in2024/other_02.png"), IMAGE)
    predict("in2024", "--submission", "s.csv", fails="would both be image 2")


def test_command_imports_no_torch_and_prints_no_warning():
    save_image(Path("a.png"), IMAGE)
    write_model("m.onnx")
    code = "import sys; from roadseg.cli.main import main; main(); "
    code += "assert not {'torch', 'lightning', 'mlflow'} & set(sys.modules)"
    command = [sys.executable, "-c", code, "predict", "a.png", "-o", "out", "--model", "m.onnx"]
    process = subprocess.run(command, capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")


def test_name_outside_the_pipe_encoding_is_escaped():
    save_image(Path("a.png"), IMAGE)
    write_model("m.onnx")
    process = start_process("predict.py", "a.png", "-o", "道", "--model", "m.onnx", env={"PYTHONIOENCODING": "cp1252"})
    exit_code, text = wait_for_process(process)
    assert (exit_code, text.split()[-1]) == (0, r"\u9053")
