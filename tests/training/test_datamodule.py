from collections import Counter

import numpy as np
import pytest
import torch
from helpers import UTM, save_image, write_dataset
from rasterio.transform import from_origin
from torch.utils.data import default_collate

from roadseg.data.index import Region
from roadseg.data.synthetic import generate_scene
from roadseg.errors import ConfigError
from roadseg.training import RoadDataModule
from roadseg.training.data_loading import load_index
from roadseg.training.device_dataset import DeviceCropDataset
from roadseg.training.regions import RegionView
from roadseg.training.run_data import RunData
from roadseg.training.samplers import CropSpec

PAPER_AUGMENT = {"crop_px": 224, "rotation": "every", "flip": False, "zoom": 0.0, "colour": 0.0}


def create_datamodule(root, **arguments):
    datamodule = RoadDataModule(root, **{"epoch_samples": 120} | arguments)
    datamodule.setup("fit")
    return datamodule


def get_crops(datamodule, epoch=0, **replacements):
    return [datamodule.train_dataset[spec._replace(**replacements)] for spec in datamodule.plan_epoch(epoch)]


def write_mosaic_with_empty_regions(root):
    pixels, mask = (np.hstack([array, np.zeros_like(array).repeat(14, 1)]) for array in generate_scene(0, 200, 300))
    save_image(root / "images/a.tif", pixels, nodata=0, **UTM)
    save_image(root / "masks/a.png", mask)


def test_batch_holds_normalized_images_masks_and_validity(data):
    datamodule = create_datamodule(data, batch_size=5, augment={"crop_px": 70})
    batch = datamodule.on_after_batch_transfer(next(iter(datamodule.train_dataloader())), 0)
    shapes = {key: (tuple(value.shape), value.dtype) for key, value in batch.items()}
    assert shapes == {
        "image": ((5, 3, 96, 96), torch.float32),
        "mask": ((5, 1, 96, 96), torch.float32),
        "valid": ((5, 1, 96, 96), torch.bool),
    }
    assert (batch["mask"].min(), batch["mask"].max()) == (0, 1)
    assert 0 <= batch["image"].min() < batch["image"].max() <= 1


@pytest.mark.parametrize(
    ("arguments", "key"), [({"flod": 1}, "data.flod"), ({"augment": {"zoom": 2.0}}, "augment.zoom")]
)
def test_invalid_argument_is_named(data, arguments, key):
    with pytest.raises(ConfigError, match=key):
        RoadDataModule(data, **arguments)


@pytest.mark.parametrize(
    "augment",
    [
        {"rotation": "none"},
        {"rotation": "quarter"},
        {"zoom": 0.4},
        PAPER_AUGMENT,
        {"transforms": {"transpose": {"_target_": "albumentations.Transpose", "p": 1}}},
    ],
)
def test_labels_stay_aligned_and_borders_are_reflected(tmp_path, augment):
    for index in range(3):
        mask = generate_scene(index, 150, 210)[1]
        save_image(tmp_path / f"images/{index}.png", np.where(mask, 200, 80).astype(np.uint8))
        save_image(tmp_path / f"masks/{index}.png", mask)
    for crop in get_crops(create_datamodule(tmp_path, augment=augment)):
        assert crop["image"].min() > 30
        assert crop["valid"].all()
        if crop["mask"].float().std() > 20:
            assert np.corrcoef(crop["image"][0].ravel(), crop["mask"].ravel())[0, 1] > 0.995


def test_extra_transform_is_applied(data):
    invert = {"invert": {"_target_": "albumentations.InvertImg", "p": 1}}
    plain, inverted = (get_crops(create_datamodule(data, augment={"transforms": specs})) for specs in ({}, invert))
    torch.testing.assert_close(inverted[0]["image"], 255 - plain[0]["image"])


@pytest.mark.parametrize("augment", [{}, PAPER_AUGMENT])
def test_no_validation_image_reaches_training(tmp_path, augment):
    for index in range(10):  # each image is identified by its gray level
        save_image(tmp_path / f"images/{index}.png", np.full((70, 90), 10 + index, np.uint8))
        save_image(tmp_path / f"masks/{index}.png", generate_scene(index, 70, 90)[1])
    datamodule = create_datamodule(tmp_path, augment=augment)
    train_levels = {int(crop["image"].max()) for crop in get_crops(datamodule)}
    val_levels = {int(batch["image"].max()) for batch in datamodule.val_dataloader()}
    assert (len(train_levels), len(val_levels)) == (8, 2)
    assert train_levels | val_levels == set(range(10, 20))


def test_paper_epoch_has_each_image_at_71_angles(data):
    specs = create_datamodule(data, augment=PAPER_AUGMENT).plan_epoch(0)
    assert Counter(spec.angle_deg for spec in specs) == dict.fromkeys(range(0, 351, 5), 8)


def test_leaky_split_divides_rotated_copies(data):
    datamodule = create_datamodule(data, augment=PAPER_AUGMENT, leaky_split=True)
    regions = datamodule.train_dataset.regions
    train_views = {RegionView(regions[spec.region_index], spec.angle_deg) for spec in datamodule.plan_epoch(0)}
    val_views = set(datamodule.val_views)
    assert (len(train_views), len(val_views), len(train_views | val_views)) == (568, 142, 710)
    assert {view.region for view in val_views} <= {view.region for view in train_views}


def test_crops_depend_on_epoch_and_seed_only(data):
    def get_crop_bytes(epoch, seed):
        return [crop["image"].numpy().tobytes() for crop in get_crops(create_datamodule(data, seed=seed), epoch)]

    assert get_crop_bytes(0, 0) == get_crop_bytes(0, 0)
    assert len({*get_crop_bytes(0, 0), *get_crop_bytes(1, 0), *get_crop_bytes(0, 1)}) == 360


def test_mixed_pixel_sizes_are_resampled_to_one(tmp_path):
    for index, metres in enumerate([0.5, 0.5, 0.5, 1, 0.25]):
        mask = np.zeros((int(64 / metres), int(96 / metres)), np.uint8)
        mask[int(16 / metres) : int(24 / metres)] = 255
        profile = {"crs": UTM["crs"], "transform": from_origin(500_000 + 1000 * index, 5_200_000, metres, metres)}
        save_image(tmp_path / f"images/{index}.tif", mask // 2 + 10 + index, **profile)
        save_image(tmp_path / f"masks/{index}.png", mask)
    datamodule = create_datamodule(tmp_path, scale=0.5, val_fraction=0.0)
    assert datamodule.metadata.pixel_size_m == pytest.approx(0.5, abs=0.001)
    for record in datamodule.index.records:
        channels, _ = datamodule.reader.read_channels(Region(record, record.window))
        assert channels.shape == (64, 96, 4)
        assert np.flatnonzero(channels[:, 0, 0] > 80).tolist() == list(range(16, 24))


@pytest.mark.parametrize(("road_width_px", "expected_scale"), [(5, 1), (14, 0.75), (50, 0.375)])
def test_auto_scale_follows_road_width(tmp_path, road_width_px, expected_scale):
    write_dataset(tmp_path, 3)
    rows, columns = np.indices((96, 128))
    for index in range(3):
        save_image(tmp_path / f"masks/{index}.png", np.abs(0.9 * rows - 0.436 * columns - 15) < road_width_px / 2)
    assert create_datamodule(tmp_path, val_fraction=0.0).metadata.scale == expected_scale


@pytest.mark.parametrize(("scale", "expected_scale"), [("auto", 1), (0.5, 0.5)])
def test_gpu_scale_factor_raises_only_an_automatic_scale(data, scale, expected_scale):
    datamodule = RoadDataModule(data, scale=scale)
    run_data = RunData.from_index(load_index(datamodule.data_config), datamodule.data_config)
    datamodule.create_datasets(run_data, stride=32, auto_scale_factor=2)
    assert datamodule.metadata.scale == expected_scale


def test_plain_crops_are_not_interpolated_or_recolored(tmp_path):
    for index in range(3):
        pixels = np.random.default_rng(index).choice([40, 200], (150, 211)).astype(np.uint8)
        save_image(tmp_path / f"images/{index}.png", pixels)
        save_image(tmp_path / f"masks/{index}.png", generate_scene(index, 150, 211)[1])
    datamodule = create_datamodule(tmp_path, scale=1.0)
    batch = datamodule.on_after_batch_transfer(default_collate(get_crops(datamodule, is_plain=True)), 0)
    assert (255 * batch["image"]).round().unique().tolist() == [40, 200]


def test_most_crops_contain_a_rare_road(tmp_path):
    save_image(tmp_path / "images/a.png", generate_scene(0, 400, 400)[0])
    save_image(tmp_path / "masks/a.png", np.pad(np.ones((6, 400), bool), [(100, 294), (0, 0)]))
    crops = get_crops(create_datamodule(tmp_path, augment={"crop_px": 64}, val_fraction=0.0))
    assert np.mean([bool(crop["mask"].any()) for crop in crops]) > 0.6  # 0.2 with uniform centers


def test_crops_avoid_empty_regions(tmp_path):
    write_mosaic_with_empty_regions(tmp_path)
    datamodule = create_datamodule(tmp_path, val_fraction=0.0)
    assert len(datamodule.train_dataset.regions) == 3
    assert all(crop["valid"].any() for crop in get_crops(datamodule))


def test_substitutes_for_an_empty_region_vary_between_crops(data):
    dataset = create_datamodule(data).train_dataset
    dataset.empty_indices.add(0)
    substitutes = {next(dataset.iterate_candidates(CropSpec(0, None, seed))) for seed in range(100)}
    assert substitutes == set(range(1, 8))


def test_paper_recipe_reaches_the_edges_of_a_large_image(tmp_path):
    save_image(tmp_path / "images/a.png", generate_scene(0, 1400, 1400)[0])
    save_image(tmp_path / "masks/a.png", np.pad(np.ones((20, 1400), bool), [(150, 1230), (0, 0)]))
    crops = get_crops(create_datamodule(tmp_path, augment=PAPER_AUGMENT, scale=0.56, val_fraction=0.0))
    assert np.mean([bool(crop["mask"].any()) for crop in crops]) > 0.2


@pytest.mark.parametrize("layout", ["resident", "streaming", "nodata"])
def test_device_dataset_cuts_the_same_crops_as_the_host(tmp_path, layout):
    if layout == "nodata":
        write_mosaic_with_empty_regions(tmp_path)
    else:
        write_dataset(tmp_path, 6, shape=(37, 53))  # smaller than a crop, so borders are reflected several times
    host, device = (create_datamodule(tmp_path, val_fraction=0.0, epoch_samples=16, scale=1.0) for _ in range(2))
    capacity_px = 2 * 37 * 53 if layout == "streaming" else 10**6
    dataset = DeviceCropDataset(device.train_dataset, torch.device("cpu"), capacity_px)
    specs = host.plan_epoch(0)
    for start in range(0, len(specs), 2):
        batch_specs = specs[start : start + 2]
        expected = host.on_after_batch_transfer(default_collate([host.train_dataset[spec] for spec in batch_specs]), 0)
        actual = device.on_after_batch_transfer(dataset.__getitems__(batch_specs), 0)
        torch.testing.assert_close(actual["image"], expected["image"], atol=0.02, rtol=0)
        torch.testing.assert_close(actual["mask"], expected["mask"], atol=0.04, rtol=0)
        assert (actual["valid"] != expected["valid"]).float().mean() < 0.001
