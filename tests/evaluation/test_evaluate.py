import csv
import json
from pathlib import Path

import cv2
import numpy as np
import pyogrio
import pytest
import rasterio
from helpers import FAST_TRAIN_OVERRIDES, UTM, load_image, save_image, write_dataset, write_model
from rasterio.transform import from_origin

import roadseg
from roadseg.data.synthetic import generate_scene
from roadseg.errors import ConfigError, DataError
from roadseg.evaluation import comparison

ROAD = np.zeros((64, 180), np.uint8)
ROAD[28:36] = 255  # 90 m by 4 m
ROAD_WITH_GAP = ROAD * ((np.arange(180) < 40) | (np.arange(180) >= 60))


def read_metrics(directory="out"):
    return json.loads(Path(directory, "metrics.json").read_text())


@pytest.mark.parametrize("predicted", ["p.tif", "p.geojson"])
@pytest.mark.parametrize("truth", ["t.tif", "t.gpkg"])
@pytest.mark.parametrize("georeferencing", [UTM, {}], ids=["georeferenced", "in pixels"])
def test_masks_and_lines_on_either_side_score_alike(cli, predicted, truth, georeferencing):
    roadseg.vectorize(save_image(Path("p.tif"), ROAD_WITH_GAP, **georeferencing), "p.geojson")
    roadseg.vectorize(save_image(Path("t.tif"), ROAD, **georeferencing), "t.gpkg")
    text = cli("evaluate", predicted, truth, "-o", "out", *([] if georeferencing else ["--pixel-size", "0.5"]))
    assert read_metrics()["apls"] == pytest.approx(0.5, abs=0.01)
    if predicted == "p.tif" or truth == "t.tif":
        assert read_metrics()["f1"] == pytest.approx(16 / 17, abs=0.03)
    else:
        assert list(read_metrics()) == ["apls"]
        assert "pixel metrics are omitted" in text


def test_directories_are_summed_and_the_worst_comes_first(cli):
    for name, mask in {"a": ROAD, "=<b>": ROAD_WITH_GAP, "c": 0 * ROAD}.items():
        save_image(Path(f"p/{name}_mask.png"), mask)
        save_image(Path(f"p/{name}_overlay.png"), generate_scene(0, 64, 180)[0])
        save_image(Path(f"t/{name.upper()}.tif"), ROAD // 255)
    save_image(Path("p/extra_mask.png"), ROAD)
    text = cli("evaluate", "p", "t", "-o", "out")
    assert "apls is omitted" in text
    assert "extra_mask.png" in text
    assert (read_metrics()["precision"], read_metrics()["recall"], "apls" in read_metrics()) == (
        1,
        pytest.approx(17 / 27),
        False,
    )
    rows = list(csv.DictReader(Path("out/images.csv").read_text().splitlines()))
    assert [row["image"] for row in rows] == ["C.tif", "'=<B>.tif", "A.tif"]
    page = Path("out/report.html").read_text()
    assert "<B>" not in page
    assert page.index("C.tif") < page.index("A.tif")
    assert "0.000 to 1.000" in page
    cli("evaluate", "p", "t", "-o", "out", fails="--overwrite")


def test_missing_predictions_and_other_grids_are_named(cli):
    for name in "abc":
        save_image(Path(f"t/{name}.tif"), ROAD, **UTM)
    save_image(Path("p/a.tif"), ROAD[1:], **UTM)
    save_image(Path("p/b.tif"), ROAD, crs=UTM["crs"], transform=from_origin(500_003, 5_200_000, 0.5, 0.5))
    cli("evaluate", "p", "t", "-o", "out", fails="c.tif has no prediction")
    save_image(Path("p/c.png"), ROAD)
    text = cli("evaluate", "p", "t", "-o", "out", fails="different grids")
    assert ("p/a.tif" in text, "p/b.tif" in text, "c.png" in text) == (True, True, False)
    assert not Path("out").exists()


def test_image_nodata_is_not_scored(cli):
    valid = np.tile(np.arange(180) >= 60, (64, 1))
    save_image(
        Path("set/images/a.tif"), ROAD_WITH_GAP // 2 + 100 * (ROAD_WITH_GAP > 0).astype(np.uint8) + 5, mask=valid, **UTM
    )
    save_image(Path("set/masks/a.png"), ROAD)
    cli("predict", "set/images", "-o", "p", "--model", write_model("m.onnx"), "--graph", "--probability")
    roadseg.vectorize(save_image(Path("t.tif"), ROAD, **UTM), "t.geojson")
    for truth in ("set", "set/masks", "t.geojson"):
        scores = roadseg.evaluate("p", truth)
        assert (scores["f1"], scores["apls"]) == (1, pytest.approx(1, abs=0.02))


def test_windows_of_a_large_mask_score_as_the_whole(monkeypatch):
    truth = generate_scene(2, 300, 500)[1]
    predicted = np.roll(truth, (5, 6), (0, 1)) > 0
    whole = roadseg.evaluate(predicted, truth, pixel_size_m=0.3)
    monkeypatch.setattr(comparison, "MAX_REGION_SIDE_PX", 96)
    assert roadseg.evaluate(predicted, truth, pixel_size_m=0.3) == whole
    assert (
        roadseg.evaluate(predicted, truth // 255 * 2 + (truth == 0) * (np.arange(500) < 9), road_value=[2])["f1"]
        == whole["f1"]
    )


@pytest.mark.slow
def test_training_reports_the_metrics_of_evaluate(cli, mlflow):
    write_dataset(Path("data"), 10, shape=(150, 170))
    cli(
        "train",
        "data.root=data",
        "data.pixel_size=0.4",
        "run_dir=run",
        *FAST_TRAIN_OVERRIDES,
        "trainer.epoch_samples=200",
    )
    for name in json.loads(Path("run/split.json").read_text())["val"]:
        cli("predict", f"data/{name}", "-o", "p", "--model", "run")
        save_image(Path("t", Path(name).name), load_image(f"data/masks/{Path(name).name}"))
    cli("evaluate", "p", "t", "-o", "out", "--pixel-size", "0.4")
    assert len(read_metrics()) == 10
    assert read_metrics()["apls"] > 0
    assert read_metrics() == pytest.approx({key: read_metrics("run")[key] for key in read_metrics()})
    cli("evaluate", "p", "t", "-o", "run", "--overwrite", fails="earlier results")


def test_a_class_that_is_absent_is_no_road():
    buildings = generate_scene(2, 90, 120)[1] // 255
    assert roadseg.vectorize(buildings, road_value=[2])["features"] == []
    assert roadseg.evaluate(buildings * 2, buildings + (buildings == 0) * 3, road_value=[2])["precision"] == 0
    with pytest.raises(DataError):
        roadseg.evaluate(buildings * 2, buildings, road_value=[2])


def test_lines_are_rasterized_at_the_road_width(cli):
    roadseg.vectorize(save_image(Path("p.tif"), ROAD, **UTM), "t.geojson")
    assert "rasterized 8 m wide" in cli("evaluate", "p.tif", "t.geojson", "-o", "out", "--road-width", 8)
    assert (read_metrics()["precision"], read_metrics()["recall"]) == pytest.approx((1, 0.5), abs=0.02)


def test_road_graph_next_to_a_mask_is_scored(cli):
    save_image(Path("p/a_mask.tif"), ROAD, **UTM)
    roadseg.vectorize(save_image(Path("broken.tif"), ROAD_WITH_GAP, **UTM), "p/a_roads.geojson")
    roadseg.vectorize("p/a_mask.tif", "streets.geojson")
    assert roadseg.evaluate("p", "streets.geojson")["apls"] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("part", ["t.shp", "t.shx", "t.dbf"])
def test_a_truncated_shapefile_is_refused(cli, part):
    roadseg.vectorize(save_image(Path("p.tif"), ROAD_WITH_GAP, **UTM), "p.gpkg")
    metadata, _, lines, fields = pyogrio.raw.read("p.gpkg")
    pyogrio.raw.write("t.shp", lines, fields, metadata["fields"], crs=metadata["crs"], geometry_type="LineString")
    assert roadseg.evaluate("p.tif", "t.shp")["apls"] > 0.99
    Path(part).write_bytes(Path(part).read_bytes()[:-8])
    cli("evaluate", "p.tif", "t.shp", "-o", "out", fails=part)


def test_mask_band_of_a_foreign_prediction_hides_no_misses():
    save_image(Path("p.tif"), ROAD, mask=np.tile(np.arange(180) < 90, (64, 1)), **UTM)
    metrics = roadseg.evaluate("p.tif", save_image(Path("t.tif"), ROAD, **UTM))
    assert (metrics["precision"], metrics["recall"]) == (1, 0.5)
    assert metrics["apls"] < 0.6


def test_truth_that_is_all_nodata_is_refused():
    save_image(Path("t.tif"), ROAD, mask=np.zeros(ROAD.shape, bool), **UTM)
    with pytest.raises(DataError):
        roadseg.evaluate(0 * ROAD, "t.tif")


def test_road_graph_of_an_earlier_prediction_is_ignored(cli):
    image = np.where(ROAD_WITH_GAP > 0, 250, np.where(ROAD > 0, 100, 5)).astype(np.uint8)
    save_image(Path("t/a.tif"), ROAD, **UTM)
    save_image(Path("a.tif"), image, **UTM)
    cli("predict", "a.tif", "-o", "p", "--model", write_model("first.onnx"), "--graph")
    assert roadseg.evaluate("p", "t")["apls"] == pytest.approx(1, abs=0.01)  # the graph bridges the gap
    cli("predict", "a.tif", "-o", "p", "--model", write_model("second.onnx", 1), "--overwrite")
    assert roadseg.evaluate("p", "t")["apls"] == pytest.approx(0.5, abs=0.02)


def test_foreign_road_graph_that_contradicts_its_mask_is_ignored():
    roadseg.vectorize(save_image(Path("t/a.tif"), ROAD, **UTM), "p/a_roads.geojson")
    save_image(Path("p/a_mask.tif"), 0 * ROAD, **UTM)
    assert roadseg.evaluate("p", "t")["apls"] == 0


def create_probability(peak=1.0):
    return peak * cv2.GaussianBlur(generate_scene(4, 128, 128)[1].astype(np.float32) / 255, (0, 0), 2)


@pytest.mark.parametrize("peak", [1, 0.7, 0.3])
@pytest.mark.parametrize(("dtype", "full_scale"), [(np.uint8, 255), (np.uint16, 65535), (np.float32, 1), (float, 255)])
def test_probabilities_are_thresholded_at_one_half(dtype, full_scale, peak):
    values = (create_probability(peak) * full_scale).astype(dtype)
    if dtype is float and peak == 0.3:  # 0 to 76.5 could also be percentages
        with pytest.raises(DataError):
            roadseg.vectorize(values)
        return
    expected = values > full_scale / 2
    assert roadseg.evaluate(values, expected)["f1"] == 1
    assert roadseg.vectorize(save_image(Path("p.tif"), values)) == roadseg.vectorize(expected)


@pytest.mark.parametrize(
    "values", [8 * create_probability() - 4, (100 * create_probability()).round().astype(np.uint8)]
)
def test_logits_and_percentages_are_refused(values):
    with pytest.raises(DataError):
        roadseg.vectorize(values)


def test_threshold_tag_overrides_one_half():
    values = (create_probability() * 255).astype(np.uint8)
    with rasterio.open(save_image(Path("p/a_probability.tif"), values), "r+") as raster:
        raster.update_tags(ROADSEG_THRESHOLD="0.3")
    save_image(Path("t/a.png"), (values > 0.3 * 255) * np.uint8(255))
    assert roadseg.evaluate("p", "t")["f1"] == 1


def test_antialiased_labels_keep_the_label_threshold_as_a_prediction():
    mask = generate_scene(4, 800, 800)[1] // 255 * np.uint8(237)
    labels = cv2.resize(mask, (130, 130), interpolation=cv2.INTER_AREA)
    assert roadseg.evaluate(labels, labels >= 191)["f1"] == 1
    assert roadseg.vectorize(labels) == roadseg.vectorize(labels >= 191)


def test_a_copy_of_blurred_labels_scores_one():
    labels = (create_probability() * 255).astype(np.uint8)
    assert roadseg.evaluate(save_image(Path("p.png"), labels), save_image(Path("t.png"), labels))["f1"] == 1


@pytest.mark.parametrize(
    ("predicted_values", "true_values", "options"),
    [
        ((1, 0), (0, 1), {"road_value": 0}),
        ((0, 255), (255, 0), {"road_value": 0}),
        ((0, 255), (1, 2), {"road_value": 2}),
        ((3, 7), (1, 2), {"road_value": 2, "predicted_road_value": 7}),
        ((1, 0), (0, 1), {"predicted_road_value": 0}),
    ],
)
def test_the_two_sides_may_have_different_encodings(predicted_values, true_values, options):
    predicted, truth = (np.array(values, np.uint8)[ROAD // 255] for values in (predicted_values, true_values))
    metrics = roadseg.evaluate(predicted, truth, **options)
    assert (metrics["f1"], metrics["background_accuracy"]) == (1, 0.875)


@pytest.mark.parametrize(("road_value", "error"), [("road", ConfigError), (9, DataError)])
def test_invalid_road_value_is_refused(road_value, error):
    classes = ROAD // 255 + 1
    with pytest.raises(error):
        roadseg.evaluate(classes, classes, road_value=road_value)


def test_same_named_tiles_are_paired_by_directory():
    for index in range(20):
        for side in "pt":
            save_image(Path(f"{side}/18/{index}/5.png"), np.roll(ROAD[:, :16], index, axis=0))
    assert roadseg.evaluate("p", "t")["f1"] == 1
