import json
import shutil

import numpy as np
import pyogrio
import pytest
import shapely
from helpers import UTM, read_dataset, save_image
from pyproj import Transformer
from rasterio.transform import from_origin

from roadseg.data.index import ReadOptions
from roadseg.data.synthetic import generate_scene
from roadseg.data.validation import scan_dataset
from roadseg.errors import DataError

PIXELS = generate_scene(0, 96, 128)[0]
GEOMETRIES = [
    shapely.LineString([(499_990, 5_199_980), (500_100, 5_199_980)]),
    shapely.box(500_010, 5_199_960, 500_014, 5_199_980),
]
EXPECTED = np.zeros((96, 128), bool)
EXPECTED[36:44] = EXPECTED[40:80, 20:28] = True


def reproject(geometries, crs):
    return shapely.transform(
        geometries, Transformer.from_crs(UTM["crs"], crs, always_xy=True).transform, interleaved=False
    )


def write_vectors(path, geometries, crs):
    pyogrio.raw.write(str(path), shapely.to_wkb(reproject(geometries, crs)), [], [], crs=crs, geometry_type="Unknown")


def format_geojson(*geometries):
    features = [{"type": "Feature", "properties": {"name": "Rue d'Été"}, "geometry": g} for g in geometries]
    return json.dumps({"type": "FeatureCollection", "features": features}, indent=1, ensure_ascii=False)


@pytest.fixture
def root(tmp_path):
    return save_image(tmp_path / "set!1/a.tif", PIXELS, **UTM).parent


@pytest.mark.parametrize("name", ["a.geojson", "streets.gpkg", "streets.shp"])
@pytest.mark.parametrize("crs", ["EPSG:32632", "EPSG:4326", "EPSG:3857"])
def test_formats_and_crs_rasterize_equally(root, tmp_path, name, crs):
    lines_only = name.endswith(".shp")  # a Shapefile holds one kind of geometry
    (tmp_path / "v").mkdir()
    write_vectors(tmp_path / "v" / name, GEOMETRIES[:1] if lines_only else GEOMETRIES, crs)
    shutil.copytree(tmp_path / "v", root, dirs_exist_ok=True)
    expected = EXPECTED & (np.arange(96)[:, None] < (44 if lines_only else 96))
    np.testing.assert_equal(read_dataset(root)[0][1], expected)
    np.testing.assert_equal(read_dataset(tmp_path / shutil.make_archive("set", "zip", root))[0][1], expected)


def test_geojson_with_bom_and_crlf_is_read(root):
    text = format_geojson(*(geometry.__geo_interface__ for geometry in reproject(GEOMETRIES, "EPSG:4326")))
    (root / "a.geojson").write_text(text, encoding="utf-8-sig", newline="\r\n")
    np.testing.assert_equal(read_dataset(root)[0][1], EXPECTED)


def test_width_is_in_meters_on_an_image_in_degrees(tmp_path):
    save_image(tmp_path / "a.tif", PIXELS, crs="EPSG:4326", transform=from_origin(10, 60, 1e-5, 1e-5))  # 0.56 by 1.11 m
    cross = [[(10.0006, 59), (10.0006, 61)], [(9.999, 59.9995), (10.002, 59.9995)]]
    (tmp_path / "a.geojson").write_text(
        format_geojson({"type": "MultiLineString", "coordinates": cross}), encoding="utf-8"
    )
    road = read_dataset(tmp_path, road_width_m=8.9)[0][1]
    assert (road[0].sum(), road[:, 0].sum()) == (16, 8)


def test_defective_geometries_are_counted_and_empty_files_mean_no_road(root):
    bow_tie = shapely.Polygon([(500_000, 5_200_000), (500_009, 5_199_991), (500_009, 5_200_000), (500_000, 5_199_991)])
    geometry = reproject(bow_tie, "EPSG:4326").__geo_interface__
    (root / "a.geojson").write_text(format_geojson(None, None, geometry), encoding="utf-8")
    for name, text in (("b", format_geojson()), ("c", "")):
        save_image(root / f"{name}.tif", PIXELS, **UTM)
        (root / f"{name}.geojson").write_text(text)
    assert scan_dataset(root, ReadOptions()).notes == [
        "2 null geometries skipped",
        "1 invalid geometries repaired or skipped",
        "1 label files of zero bytes read as having no road",
    ]
    assert [road.any() for _, road, _ in read_dataset(root)] == [True, False, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_geojson({"type": "LineString", "coordinates": [[46.9, 9], [46.91, 9]]}), "overlaps no image"),
        (format_geojson(GEOMETRIES[0].__geo_interface__), "overlaps no image"),
        (format_geojson(GEOMETRIES[0].__geo_interface__)[:120], "cannot be read"),
    ],
)
def test_unusable_labels_are_refused(root, text, message):
    (root / "a.geojson").write_text(text, encoding="utf-8")
    with pytest.raises(DataError, match=f"a.geojson {message}"):
        read_dataset(root)
