"""Prediction as tasks: in threads, on a local Dask cluster, and on a running one."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
import rasterio
import shapely
from helpers import UTM, load_image, save_image, start_process, wait_for_process, write_model
from prediction_scenes import IMAGE, ROAD, generate_noise, list_outputs, load_mask, save_crop, write_area

from roadseg.prediction import batch, windows
from roadseg.prediction.ensemble import load_models
from roadseg.prediction.executors import ThreadExecutor
from roadseg.prediction.jobs import OutputKind, PredictionOptions

WAIT_TIMEOUT_S = 180
OUTPUT_OPTIONS = ("--overlay", "--probability")


@dataclass(frozen=True)
class TaskExecutor(ThreadExecutor):
    """Cuts a scene into the tasks of a cluster, but runs them in this process."""

    def count_worker_threads(self):
        return 1


def wait_until(condition, process):
    deadline = time.monotonic() + WAIT_TIMEOUT_S
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def list_finished_windows():
    return list(Path("out").glob(".*.windows/*/window_*.npz"))


def assert_same_files(expected_directory="expected"):
    assert list_outputs() == list_outputs(expected_directory)
    for name in list_outputs():
        assert Path("out", name).read_bytes() == Path(expected_directory, name).read_bytes(), name


def save_wide_scene(width=9000, height=150):
    pixels = generate_noise(height, width)
    pixels[:, 4000:4200] = 0
    return save_crop("a.tif", pixels, nodata=0, tiled=True)


@pytest.fixture
def treat_scenes_as_large(monkeypatch):
    monkeypatch.setattr(batch, "MAX_SMALL_SCENE_PIXELS", 0)


@pytest.mark.usefixtures("treat_scenes_as_large")
@pytest.mark.parametrize(
    ("shape", "scales"),
    [
        ((70, 9000), [0.7]),
        ((9000, 70), [0.7, 0.4]),
        pytest.param((4300, 4500), [0.45], marks=pytest.mark.slow),
    ],
)
def test_tasks_write_the_same_bytes_as_one_pass(shape, scales):
    path = save_wide_scene(*shape[::-1])
    model = load_models([write_model(f"{scale}.onnx", reach=2, scale=scale) for scale in scales])
    options = PredictionOptions((OutputKind.MASK, OutputKind.OVERLAY, OutputKind.PROBABILITY))
    batch.predict_files(ThreadExecutor(model), [path], Path("expected"), options)
    batch.predict_files(TaskExecutor(model), [path], Path("out"), options)
    assert_same_files()


@pytest.mark.usefixtures("treat_scenes_as_large")
@pytest.mark.parametrize(("arguments", "expected_task_count"), [([], 1), (["--threshold", "0.4"], 3)])
def test_interrupted_scene_resumes_only_with_the_same_options(predict, monkeypatch, arguments, expected_task_count):
    path = save_wide_scene(height=40)
    encode_window, encoded_windows = windows.SceneTasks.encode_window, []

    def interrupt_last_window(tasks, model, window):
        if window.col_off > 8000:
            raise KeyboardInterrupt
        return encode_window(tasks, model, window)

    def record_window(tasks, model, window):
        encoded_windows.append(window)
        return encode_window(tasks, model, window)

    monkeypatch.setattr(windows.SceneTasks, "encode_window", interrupt_last_window)
    with pytest.raises(KeyboardInterrupt):
        batch.predict_files(TaskExecutor(load_models(["m.onnx"])), [path], Path("out"), PredictionOptions())
    monkeypatch.setattr(windows.SceneTasks, "encode_window", record_window)
    predict(path, *arguments)
    assert len(encoded_windows) == expected_task_count
    predict(path, *arguments, "-o", "expected")
    assert_same_files()


@pytest.fixture(scope="module")
def scheduler_address(tmp_path_factory):
    """A cluster on loopback whose worker has two threads, and another working directory."""
    from distributed import LocalCluster

    directory = tmp_path_factory.mktemp("cluster")
    settings = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": directory}
    with LocalCluster(n_workers=1, threads_per_worker=2, **settings) as cluster:
        with cluster.get_client() as client:
            client.run(os.chdir, directory)
        yield cluster.scheduler_address


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["ensemble", "mosaic with an area", "16 bits with a blank border", "large PNG", "small files"]
)
def test_running_cluster_writes_the_same_bytes_as_one_process(predict, scheduler_address, case):
    pixels, arguments = generate_noise(900, 5000), []
    write_model("m.onnx", reach=1, scale=0.5)
    if case == "ensemble":
        save_crop("in/a.tif", pixels)
        arguments = ["--model", write_model("other.onnx", reach=2, scale=0.3)]
    elif case == "mosaic with an area":
        for left in range(0, 5000, 1000):
            save_crop(f"in/{left}.tif", pixels[:, left : left + 1000], left)
        arguments = ["--mosaic", "town", "--aoi", write_area("area.geojson", shapely.box(100, 100, 4900, 400))]
    elif case == "16 bits with a blank border":
        pixels[:, :500] = 0
        save_crop("in/a.tif", pixels.astype(np.uint16) * 8, compress="deflate", zlevel=1)
    elif case == "large PNG":
        save_image(Path("in/a.png"), pixels, compress_level=1)
    else:
        for index in range(20):
            save_image(Path(f"in/{index}.png"), np.roll(IMAGE, index, axis=1))
    predict("in", *arguments, *OUTPUT_OPTIONS, "-o", "expected")
    assert "2 worker threads" in predict("in", *arguments, *OUTPUT_OPTIONS, "--scheduler", scheduler_address)
    assert_same_files()


@pytest.mark.slow
def test_corrupt_images_do_not_stop_a_cluster(predict, scheduler_address):
    save_image(Path("in/good.png"), IMAGE)
    for name, height in (("small.tif", 100), ("large.tif", 900)):
        path = save_crop(Path("in", name), generate_noise(height, 5000), tiled=True, mask=np.ones((height, 5000), bool))
        os.truncate(path, path.stat().st_size // 2)
    text = predict("in", "--scheduler", scheduler_address, fails="large.tif cannot be read")
    assert "small.tif cannot be read" in text
    np.testing.assert_equal(load_image("out/good_mask.png"), ROAD * 255)


@pytest.mark.slow
def test_unreachable_scheduler_is_an_error(predict, monkeypatch):
    import socket

    monkeypatch.setattr("roadseg.prediction.cluster.CONNECT_TIMEOUT_S", 1)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}"
        predict(save_crop("a.tif", IMAGE), "--scheduler", address, fails=address)


@pytest.fixture
def start_long_job():
    """Return a function that starts two workers on a scene of twelve windows, and the expected mask."""
    write_model("m.onnx")
    pixels = np.tile(generate_noise(1000, 4096)[..., 0], (1, 12))
    save_crop("a.tif", pixels, tiled=True)
    processes = []

    def start_job():
        processes.append(start_process("predict.py", "a.tif", "-o", "out", "--model", "m.onnx", "--workers", 2))
        return processes[-1]

    yield start_job, pixels > 127
    for process in processes:
        process.kill()


def list_workers(process):
    return [child for child in psutil.Process(process.pid).children() if "spawn_main" in " ".join(child.cmdline())]


@pytest.mark.slow
def test_local_cluster_listens_on_loopback_and_survives_a_killed_worker(start_long_job):
    start_job, expected = start_long_job
    process = start_job()
    wait_until(list_finished_windows, process)
    workers = list_workers(process)
    connections = [item for member in (psutil.Process(process.pid), *workers) for item in member.net_connections()]
    assert (len(workers), {connection.laddr.ip for connection in connections}) == (2, {"127.0.0.1"})
    workers[0].kill()
    exit_code, text = wait_for_process(process)
    assert exit_code == 0, text
    np.testing.assert_equal(load_mask("out/a_mask.tif")[0], expected)
    assert os.listdir("out") == ["a_mask.tif"]


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_rerun_keeps_the_windows_of_a_killed_client(start_long_job, signal_number):
    start_job, expected = start_long_job
    process = start_job()
    wait_until(lambda: len(list_finished_windows()) >= 2, process)
    process.send_signal(signal_number)
    wait_for_process(process)  # the workers hold its pipe, so they have ended too
    finished_count = len(list_finished_windows())
    assert not Path("out/a_mask.tif").exists()
    exit_code, text = wait_for_process(start_job())
    assert (exit_code, f"{finished_count} of 12 windows" in text) == (0, True), text
    np.testing.assert_equal(load_mask("out/a_mask.tif")[0], expected)
    with rasterio.open("out/a_mask.tif") as raster:
        assert raster.transform == UTM["transform"]
