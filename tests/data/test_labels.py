import cv2
import numpy as np
import pytest
from helpers import read_dataset, save_image
from PIL import Image

import roadseg
from roadseg.data.index import ReadOptions
from roadseg.data.synthetic import generate_scene
from roadseg.data.validation import scan_dataset
from roadseg.errors import ConfigError, DataError

SCENES = [generate_scene(seed, 96, 128) for seed in range(3)]
ROADS = [mask > 0 for _, mask in SCENES[:2]] + [np.zeros((96, 128), bool)]


def colorize(road, color, dtype=np.uint8):
    return (road[..., None] * np.array(color)).astype(dtype).squeeze()


def soften(road, peak, threshold, dtype=np.uint8):
    """Return a mask whose edges cross `threshold` exactly at the boundary of `road`."""
    blurred = cv2.GaussianBlur(road.astype(np.float32), (5, 5), 1).astype(float).round(4)
    return np.where(road, threshold + (peak - threshold) * blurred, 0.98 * threshold * blurred).astype(dtype)


def create_palette_image(indices, colors):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.array(colors, np.uint8).tobytes())
    return image


ENCODINGS = {
    "0/1": (".png", lambda road: colorize(road, 1), {}),
    "0/150": (".tif", lambda road: colorize(road, 150), {}),
    "1-bit": (".png", lambda road: road, {}),
    "1-bit tiff": (".tif", lambda road: colorize(road, 1), {"nbits": 1}),
    "16-bit": (".png", lambda road: colorize(road, 65535, np.uint16), {}),
    "float": (".tif", lambda road: colorize(road, 1, np.float32), {}),
    "NaN background": (".tif", lambda road: np.where(road, 1, np.nan).astype(np.float32), {"nodata": np.nan}),
    "nodata=0": (".tif", lambda road: colorize(road, 255), {"nodata": 0}),
    "nodata=255": (".tif", lambda road: colorize(road, 255), {"nodata": 255}),
    "burned into nodata": (".tif", lambda road: np.where(road, 1, 255).astype(np.uint8), {"nodata": 255}),
    "soft to 237": (".png", lambda road: soften(road, 237, 191), {}),
    "soft to 150": (".png", lambda road: soften(road, 150, 75), {}),
    "soft 16-bit": (".png", lambda road: soften(road, 65535, 191 * 257, np.uint16), {}),
    "soft float": (".tif", lambda road: soften(road, 1, 0.75, np.float32), {}),
    "palette": (".png", lambda road: create_palette_image(road, [[0, 0, 0], [128, 0, 0]]), {}),
    "palette, white first": (".png", lambda road: create_palette_image(~road, [[255] * 3, [0] * 3]), {}),
    "palette without black": (".png", lambda road: create_palette_image(road, [[68, 1, 84], [253, 231, 37]]), {}),
    "white": (".png", lambda road: colorize(road, [255] * 3), {}),
    "red": (".png", lambda road: colorize(road, [255, 0, 0]), {}),
    "opaque RGBA": (".png", lambda road: colorize(road, [255, 255, 255, 0]) + np.uint8([0, 0, 0, 255]), {}),
    "on transparent": (".png", lambda road: colorize(road, [255, 0, 0, 255]), {}),
    "black on transparent": (".png", lambda road: colorize(road, [0, 0, 0, 255]), {}),
    "translucent": (".png", lambda road: colorize(road, [255, 0, 0, 102]), {}),
    "palette, black on transparent": (
        ".png",
        lambda road: create_palette_image(road, [[255] * 3, [0] * 3]),
        {"transparency": 0},
    ),
    "JPEG": (".jpg", lambda road: colorize(road, 255), {}),
    "JPEG 0/150": (".jpg", lambda road: colorize(road, 150), {"quality": 90}),
    "JPEG red": (".jpg", lambda road: colorize(road, [255, 0, 0]), {"quality": 90}),
}


def write_labels(root, labels, suffix=".png", **options):
    for i, label in enumerate(labels):
        save_image(root / f"images/{i}.png", SCENES[i][0])
        save_image(root / f"masks/{i}{suffix}", label, **options)
    return root


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_encodings_decode_to_equal_roads(tmp_path, encoding):
    suffix, encode, options = ENCODINGS[encoding]
    for (_, road, valid), expected in zip(
        read_dataset(write_labels(tmp_path, map(encode, ROADS), suffix, **options)), ROADS, strict=True
    ):
        assert (road != expected).mean() <= (0.001 if encoding == "JPEG red" else 0)
        assert valid.all()


def create_class_mask(values):
    label = colorize(ROADS[0], values[0])
    label[:20, :30] = values[1]
    return label


@pytest.mark.parametrize(
    ("values", "listed", "choice"),
    [
        ((2, 1), "0, 1, 2", 2),
        ((1, 255), "0, 1, 255", 1),
        (([255, 0, 0], [0, 0, 255]), "0, #0000ff, #ff0000", "#FF0000"),
    ],
)
def test_multiclass_labels_require_road_value(tmp_path, values, listed, choice):
    write_labels(tmp_path, [create_class_mask(values)])
    with pytest.raises(DataError, match=f"{listed};.*data.road_value"):
        read_dataset(tmp_path)
    expected = ROADS[0].copy()
    expected[:20, :30] = False
    np.testing.assert_equal(read_dataset(tmp_path, road_value=[choice])[0][1], expected)


@pytest.mark.parametrize("other", [colorize(ROADS[1], 255), soften(ROADS[1], 237, 191)])
def test_0_1_mask_among_brighter_masks_is_refused(tmp_path, other):
    with pytest.raises(DataError, match="several classes"):
        read_dataset(write_labels(tmp_path, [colorize(ROADS[0], 1), other]))


def test_encoding_is_inferred_across_files(tmp_path):
    faint = soften(ROADS[1], 237, 191) * ~ROADS[1]  # only a road's outer edge
    assert not read_dataset(write_labels(tmp_path, [soften(ROADS[0], 237, 191), faint]))[1][1].any()


def test_nodata_as_third_value_is_unlabeled(tmp_path):
    ((_, road, valid),) = read_dataset(write_labels(tmp_path, [create_class_mask((1, 255))], ".tif", nodata=255))
    assert (~valid).sum() == 600
    np.testing.assert_equal(road, ROADS[0] & valid)


@pytest.mark.parametrize("road_value", [0, [0], (0.0,), np.uint8(0), "#000000"])
def test_road_value_may_be_a_scalar_or_a_sequence(road_value):
    mask = np.full((96, 128), 255, np.uint8)
    mask[44:52] = 0
    (feature,) = roadseg.vectorize(mask, road_value=road_value)["features"]
    assert np.array(feature["geometry"]["coordinates"])[:, 1] == pytest.approx(48, abs=1)


@pytest.mark.parametrize("road_value", ["red", "#ff00", [None]])
def test_malformed_road_value_is_refused(road_value):
    with pytest.raises(ConfigError):
        roadseg.vectorize(ROADS[0], road_value=road_value)


@pytest.mark.parametrize("encoding", ["0/1", "white", "soft to 150", "JPEG"])
def test_inverted_masks_require_road_value_0(tmp_path, encoding):
    suffix, encode, options = ENCODINGS[encoding]
    labels = [encode(road) for road in ROADS]
    write_labels(tmp_path, [np.max(labels) - label for label in labels], suffix, **options)
    with pytest.raises(DataError, match="road_value=0"):
        read_dataset(tmp_path)
    for (_, road, _), expected in zip(read_dataset(tmp_path, road_value=[0]), ROADS, strict=True):
        assert (road != expected).mean() < 0.005


def test_inverted_mask_among_others_is_named(tmp_path):
    with pytest.raises(DataError, match=r"inverted.*masks/1\.png"):
        read_dataset(write_labels(tmp_path, [ROADS[0], ~ROADS[1], ROADS[2]]))


def test_chip_on_a_wide_road_is_not_taken_for_inverted(tmp_path):
    wide_road = np.tile(np.arange(128) > 20, (96, 1))
    assert read_dataset(write_labels(tmp_path, [ROADS[0], wide_road, ROADS[2]]))[1][1].mean() > 0.8


@pytest.mark.parametrize("area", [np.s_[:, 100:], np.s_[20:60, 30:80], np.s_[:6]], ids=["side", "cloud", "margin"])
def test_nodata_that_is_not_shaped_like_roads_is_not_road(tmp_path, area):
    mask = np.zeros((96, 128), np.uint8)
    mask[area] = 255
    truth = save_image(tmp_path / "truth.tif", mask, nodata=255)
    with pytest.raises(DataError, match="nodata"):
        roadseg.evaluate(mask > 0, truth)
    assert roadseg.evaluate(mask > 0, truth, ignore_value=255)["background_accuracy"] == 1


def test_mask_band_of_a_label_is_unlabeled(tmp_path):
    has_data = np.tile(np.arange(128) < 100, (96, 1))
    write_labels(tmp_path, [colorize(ROADS[0], 1)], ".tif", mask=has_data)
    np.testing.assert_equal(read_dataset(tmp_path)[0][2], has_data)


VOC_PALETTE = [[0, 0, 0], [128, 0, 0], [0, 128, 0], *[[0, 0, 0]] * 252, [224, 224, 192]]


@pytest.mark.parametrize("encode", [np.asarray, lambda mask: create_palette_image(mask, VOC_PALETTE)])
def test_ignore_value_is_suggested_and_excluded(tmp_path, encode):
    write_labels(tmp_path, [encode(create_class_mask((1, 255)))])
    with pytest.raises(DataError, match=r"road_value=1 .*ignore_value=255"):
        read_dataset(tmp_path)
    ((_, road, valid),) = read_dataset(tmp_path, ignore_value=[255])
    assert (~valid).sum() == 600
    np.testing.assert_equal(road, ROADS[0] & valid)


@pytest.mark.parametrize("road_index", [1, 2])
def test_palette_index_is_suggested_and_selects_its_color(tmp_path, road_index):
    mask = create_class_mask((road_index, 3 - road_index))
    write_labels(tmp_path, [create_palette_image(mask, VOC_PALETTE)])
    with pytest.raises(DataError, match=f"road_value={road_index} "):
        read_dataset(tmp_path)
    np.testing.assert_equal(read_dataset(tmp_path, road_value=[road_index])[0][1], mask == road_index)


@pytest.mark.parametrize(
    ("name", "text", "values", "road_value"),
    [
        ("masks/_classes.csv", "Pixel Value, Class\n0, background\n1, building\n2, road", (2, 1), None),
        ("_classes.csv", '\ufeffPixel Value;Class\r\n"0";"other"\r\n1;Paved way\r\n2;roof', (1, 2), ["paved way"]),
        ("labelmap.txt", "# label:color_rgb\nroad:250,50,80::\ntree:0,99,0::", ([250, 50, 80], [0, 99, 0]), None),
        ("class_dict.csv", "name,r,g,b\nRailroad,0,99,0\nRoad,9,9,200", ([9, 9, 200], [0, 99, 0]), None),
    ],
)
def test_class_table_names_the_road(tmp_path, name, text, values, road_value):
    write_labels(tmp_path, [create_class_mask(values)])
    (tmp_path / name).write_text(text, encoding="utf-8")
    expected = ROADS[0].copy()
    expected[:20, :30] = False
    np.testing.assert_equal(read_dataset(tmp_path, road_value=road_value)[0][1], expected)


@pytest.mark.parametrize(
    ("ordinary", "faulty"),
    [(ROADS[0], ~ROADS[1]), (soften(ROADS[0], 237, 191), colorize(ROADS[1], 1))],
    ids=["inverted", "0/1 among soft"],
)
def test_faulty_mask_outside_the_scanned_sample_is_refused_when_read(tmp_path, ordinary, faulty):
    index = scan_dataset(write_labels(tmp_path, [ordinary, faulty]), ReadOptions(), max_pixels=1)
    assert index.errors == []
    assert index.read(index.records[0].labeled_region)[1].any()
    with pytest.raises(DataError):
        index.read(index.records[1].labeled_region)
