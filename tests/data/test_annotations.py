import base64
import json

import cv2
import numpy as np
import pytest
from helpers import read_dataset, save_image

import roadseg
from roadseg.data.index import ReadOptions
from roadseg.data.synthetic import generate_scene
from roadseg.data.validation import scan_dataset
from roadseg.errors import DataError

HEIGHT, WIDTH = 40, 60
OUTLINE = [[0, 10], [60, 10], [60, 18], [0, 18]]
OTHER_OUTLINE = [[0, 30], [10, 30], [10, 40], [0, 40]]
EXPECTED = np.zeros((HEIGHT, WIDTH), bool)
EXPECTED[10:18] = True
RUN_LENGTHS = [10, *[8, 32] * (WIDTH - 1), 8, 22]
COMPRESSED_RUN_LENGTHS = ":8P1" + "0" * (2 * WIDTH - 3) + "F"
ENCODED_MASK = base64.b64encode(cv2.imencode(".png", np.ones((8, WIDTH), np.uint8))[1]).decode()


def write_image(path, seed=0):
    save_image(path, generate_scene(seed, HEIGHT, WIDTH)[0])


def write_labelme(path, shapes, **members):
    path.parent.mkdir(parents=True, exist_ok=True)
    document = {"shapes": shapes, "imagePath": "..\\old\\name.jpg", "imageWidth": WIDTH, "imageHeight": HEIGHT}
    path.write_text(json.dumps(document | members), encoding="utf-8-sig")


def write_coco(path, file_names, segmentations, class_names=("road",)):
    """Give the first image one segmentation of each class."""
    path.parent.mkdir(parents=True, exist_ok=True)
    document = {
        "images": [{"id": i, "file_name": name, "width": WIDTH, "height": HEIGHT} for i, name in enumerate(file_names)],
        "categories": [{"id": i, "name": name} for i, name in enumerate(class_names, 1)],
        "annotations": [
            {"image_id": 0, "category_id": i, "segmentation": item} for i, item in enumerate(segmentations, 1)
        ],
    }
    path.write_text(json.dumps(document))


def flatten(outline):
    return [np.ravel(outline).tolist()]


@pytest.mark.parametrize(
    "shape",
    [
        {"points": OUTLINE},
        {"points": [[60, 18], [0, 10]], "shape_type": "rectangle"},
        {"points": [[-9, 14], [30, 14], [70, 14]], "shape_type": "linestrip"},
        {"points": [[0, 10], [59, 17]], "shape_type": "mask", "mask": ENCODED_MASK},
    ],
)
@pytest.mark.parametrize("directory", [".", "annotations"])
def test_labelme_shapes_are_rasterized(tmp_path, shape, directory):
    write_image(tmp_path / "a.jpg")
    write_image(tmp_path / "not_annotated.jpg", 1)
    write_labelme(tmp_path / directory / "a.json", [{"label": "Straße"} | shape])
    ((_, road, _),) = read_dataset(tmp_path, pixel_size=0.5)
    np.testing.assert_equal(road, EXPECTED)


@pytest.mark.parametrize(
    "segmentation",
    [flatten(OUTLINE), *({"size": [HEIGHT, WIDTH], "counts": item} for item in (RUN_LENGTHS, COMPRESSED_RUN_LENGTHS))],
)
def test_coco_segmentations_are_rasterized(tmp_path, segmentation):
    write_image(tmp_path / "images/default/a.jpg")
    write_image(tmp_path / "images/default/b.jpg", 1)
    write_coco(tmp_path / "annotations/instances_default.json", ["a.jpg", "b.jpg"], [segmentation])
    np.testing.assert_equal([road for _, road, _ in read_dataset(tmp_path)], [EXPECTED, np.zeros_like(EXPECTED)])


@pytest.mark.parametrize("json_name", ["{}/_annotations.coco.json", "annotations/instances_{}.json"])
def test_coco_splits_with_equal_image_names_are_kept_apart(tmp_path, json_name):
    for seed, split in enumerate(("train", "valid", "test")):
        write_image(tmp_path / split / "a.jpg", seed)
        write_coco(tmp_path / json_name.format(split), ["a.jpg"], [flatten(OUTLINE)])
    index = scan_dataset(tmp_path, ReadOptions())
    assert index.errors == []
    assert [(record.pair.label.name, record.pair.in_val_directory) for record in index.records] == [
        (json_name.format("train"), False),
        (json_name.format("valid"), True),
    ]


@pytest.mark.parametrize(
    ("class_names", "road_value"),
    [(("Roads", "building"), None), (("paved", "roof"), ["Paved"]), (("paved", "roof"), [1.0])],
)
def test_road_class_is_chosen_by_name_or_id(tmp_path, class_names, road_value):
    write_image(tmp_path / "a.jpg")
    write_coco(tmp_path / "coco.json", ["a.jpg"], [flatten(OUTLINE), flatten(OTHER_OUTLINE)], class_names)
    ((_, road, valid),) = read_dataset(tmp_path, road_value=road_value, ignore_value=[class_names[1]])
    np.testing.assert_equal(road, EXPECTED)
    assert (~valid).sum() == 100


@pytest.mark.parametrize(
    ("shapes", "members", "message"),
    [
        ([{"label": name, "points": OUTLINE} for name in ("paved", "roof")], {}, "paved, roof"),
        ([{"label": "building", "points": OUTLINE}], {}, "building"),
        ([{"label": "road", "points": OUTLINE}], {"imageWidth": 120}, "120"),
        ([{"label": "road", "points": [[0, 0], [9, None], [9, 9]]}], {}, r"a\.json"),
        ([{"label": "road", "points": OUTLINE, "shape_type": "line"}], {}, "pixel_size"),
    ],
)
def test_ambiguous_or_malformed_annotation_is_refused(tmp_path, shapes, members, message):
    write_image(tmp_path / "a.jpg")
    write_labelme(tmp_path / "a.json", shapes, **members)
    with pytest.raises(DataError, match=message):
        read_dataset(tmp_path)


def test_coco_without_segmentation_is_refused(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_coco(tmp_path / "coco.json", ["a.jpg"], [[]])
    with pytest.raises(DataError, match="bounding box"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("truth", ["set", "set/annotations", "set/annotations/coco.json"])
def test_evaluate_reads_annotations(tmp_path, truth):
    write_image(tmp_path / "set/images/a.jpg")
    write_coco(tmp_path / "set/annotations/coco.json", ["a.jpg"], [flatten(OUTLINE)])
    save_image(tmp_path / "out/a_mask.png", EXPECTED & (np.arange(WIDTH) < WIDTH / 2))
    metrics = roadseg.evaluate("out", truth)
    assert (metrics["precision"], metrics["recall"]) == (1, 0.5)
