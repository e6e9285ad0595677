"""Annotations in pixel coordinates, in the JSON formats of labelme and COCO."""

import base64
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import shapely
from affine import Affine
from rasterio import features
from rasterio.windows import Window

from roadseg.data.labels.shapes import format_road_value_hint
from roadseg.data.labels.values import ValueChoice, list_choices
from roadseg.errors import DataError, format_truncated_list
from roadseg.files import FileInfo, parse_json, read_text
from roadseg.geo.class_names import is_other_name, is_road_name

IGNORE_CLASS_NAME = "__ignore__"  # labelme's convention
MALFORMED_ERRORS = (LookupError, TypeError, ValueError, AttributeError, shapely.errors.ShapelyError, cv2.error)


@dataclass(frozen=True, eq=False)
class Shape:
    """One annotated object. `content` is its JSON object, from which the geometry is built when it is needed."""

    class_name: str
    class_id: int | None
    content: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Annotation:
    """The shapes of one image.

    Attributes:
        file: The JSON file.
        image_names: The paths that the image may have, the most reliable first.
        size: The width and height of the image that was annotated, if the file gives them.
        shapes: The objects of every class.
    """

    file: FileInfo
    image_names: list[str]
    size: tuple[int, int] | None
    shapes: list[Shape]

    def rasterize(self, class_names: Collection[str], window: Window, line_width_px: float | None) -> np.ndarray:
        """Return the (H, W) bool mask of the shapes of some classes.

        Args:
            class_names: The classes.
            window: The pixels to rasterize.
            line_width_px: The width of lines, if the pixel size is known.

        Raises:
            DataError: A shape is malformed, has no outline, or is a line of unknown width.
        """
        try:
            shapes = [shape for shape in self.shapes if shape.class_name in class_names]
            geometries = [geometry for shape in shapes for geometry in _build_geometries(shape.content, line_width_px)]
        except MALFORMED_ERRORS as error:
            raise DataError(f"{self.file.path} has an unusable shape for {self.image_names[-1]}: {error}") from error
        if not geometries:
            return np.zeros((window.height, window.width), bool)
        transform = Affine.translation(window.col_off, window.row_off)
        mask = features.rasterize(geometries, (window.height, window.width), transform=transform, dtype="uint8")
        return np.asarray(mask > 0)


def read_annotations(file: FileInfo) -> list[Annotation]:
    """Return the annotations in a JSON file, of which there are none if it is in another format.

    Raises:
        DataError: The file is not JSON, or is a malformed labelme or COCO file.
    """
    document = parse_json(file.path, read_text(file.path))
    try:
        if isinstance(document, dict) and "shapes" in document:
            return [_parse_labelme(file, document)]
        if isinstance(document, dict) and {"images", "annotations", "categories"} <= document.keys():
            return _parse_coco(file, document)
    except MALFORMED_ERRORS as error:
        raise DataError(f"{file.path} is a malformed labelme or COCO file ({error!r}); export it again") from error
    return []


def _parse_size(width: Any, height: Any) -> tuple[int, int] | None:
    return (int(width), int(height)) if width and height else None


def _parse_labelme(file: FileInfo, document: dict) -> Annotation:
    shapes = [Shape(str(shape["label"]).strip(), None, shape) for shape in document["shapes"]]
    size = _parse_size(document.get("imageWidth"), document.get("imageHeight"))
    own_name = file.name.rpartition("/")[2]  # files are often renamed in pairs, which leaves imagePath stale
    return Annotation(file, [own_name, document.get("imagePath") or own_name], size, shapes)


def _parse_coco(file: FileInfo, document: dict) -> list[Annotation]:
    class_names = {int(category["id"]): str(category["name"]).strip() for category in document["categories"]}
    shapes = defaultdict(list)
    for item in document["annotations"]:
        class_id = int(item["category_id"])
        shapes[str(item["image_id"])].append(Shape(class_names[class_id], class_id, item))
    unknown_ids = shapes.keys() - {str(image["id"]) for image in document["images"]}
    if unknown_ids:
        raise ValueError(f"no image has the id {format_truncated_list(sorted(unknown_ids))}")
    return [
        Annotation(
            file, [image["file_name"]], _parse_size(image.get("width"), image.get("height")), shapes[str(image["id"])]
        )
        for image in document["images"]
    ]


def _build_geometries(content: dict[str, Any], line_width_px: float | None) -> list[shapely.Geometry]:
    if "points" in content:
        return _build_labelme_geometries(content, line_width_px)
    segmentation = content.get("segmentation")
    if not segmentation:
        raise ValueError("it has only a bounding box; export the annotations with their segmentation")
    if isinstance(segmentation, dict):
        return _polygonize(_decode_run_lengths(segmentation), 0, 0)
    outlines = segmentation if isinstance(segmentation[0], list) else [segmentation]
    rings = [_convert_points(outline) for outline in outlines]
    return [shapely.Polygon(ring) for ring in rings if len(ring) >= 3]


def _convert_points(numbers: list) -> np.ndarray:
    points = np.array(numbers, float).reshape(-1, 2)
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is not a number")
    return points


def _build_labelme_geometries(content: dict[str, Any], line_width_px: float | None) -> list[shapely.Geometry]:
    points = _convert_points(content["points"])
    kind = content.get("shape_type") or "polygon"
    if kind in ("point", "points") or len(points) < 2:
        return []
    if kind == "rectangle":
        return [shapely.box(*points.min(axis=0), *points.max(axis=0))]
    if kind == "circle":
        return [shapely.Point(points[0]).buffer(float(np.linalg.norm(points[1] - points[0])))]
    if kind == "mask":
        mask = cv2.imdecode(np.frombuffer(base64.b64decode(content["mask"]), np.uint8), cv2.IMREAD_GRAYSCALE)
        return _polygonize(np.asarray(mask) > 0, *points[0].astype(int))
    if kind in ("line", "linestrip"):
        if line_width_px is None:
            raise ValueError("it is a line, whose width in pixels needs data.pixel_size (--pixel-size in evaluate)")
        return [shapely.LineString(points).buffer(max(line_width_px, 1) / 2)]
    return [shapely.Polygon(points)] if len(points) >= 3 else []


def _polygonize(mask: np.ndarray, left: int, top: int) -> list[shapely.Geometry]:
    outlines = features.shapes(mask.astype(np.uint8), mask, transform=Affine.translation(left, top))
    return [shapely.geometry.shape(outline) for outline, _ in outlines]


def _decode_run_lengths(segmentation: dict[str, Any]) -> np.ndarray:
    """Decode COCO's run-length encoding, whose runs alternate from background and go down the columns."""
    height, width = segmentation["size"]
    counts = segmentation["counts"]
    lengths = _decompress_run_lengths(counts) if isinstance(counts, str) else counts
    if sum(lengths) != height * width:
        raise ValueError(f"its run lengths add up to {sum(lengths)}, expected {height * width}")
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(width, height).T.copy()


def _decompress_run_lengths(text: str) -> list[int]:
    """Decode signed integers of 5 bits per character. From the fourth, each is relative to the last but one."""
    lengths: list[int] = []
    value = bit_count = 0
    for character in text:
        code = ord(character) - ord("0")
        value |= (code & 0b11111) << bit_count
        bit_count += 5
        if code & 0b100000:  # more characters follow
            continue
        if code & 0b10000:  # negative
            value -= 1 << bit_count
        lengths.append(value + lengths[-2] if len(lengths) > 2 else value)
        value = bit_count = 0
    return lengths


def select_classes(
    annotations: Iterable[Annotation], road_value: ValueChoice, ignore_value: ValueChoice
) -> tuple[set[str], set[str]]:
    """Choose the classes that are road: those of `road_value`, or those named for roads, or the only one.

    Args:
        annotations: The annotations of a whole data set.
        road_value: Class names, or COCO category ids.
        ignore_value: The same, for the classes that are unlabeled.

    Returns:
        The names of the road classes, and of the ignored classes.

    Raises:
        DataError: No class is chosen, although there are shapes.
    """
    classes = {(shape.class_name, shape.class_id) for annotation in annotations for shape in annotation.shapes}

    def match_classes(choice: ValueChoice) -> set[str]:
        texts = {item.lower() if isinstance(item, str) else f"{item:g}" for item in list_choices(choice)}
        return {name for name, class_id in classes if texts & {name.lower(), str(class_id)}}

    ignored = match_classes(ignore_value) | match_classes(IGNORE_CLASS_NAME)
    names = {name for name, _ in classes} - ignored
    if road_value is not None:
        road_names = match_classes(road_value)
    elif len(names) == 1:
        road_names = {name for name in names if not is_other_name(name)}
    else:
        road_names = set(filter(is_road_name, names))
    if names and not road_names:
        problem = "no class is named for roads" if road_value is None else f"no class matches road_value={road_value}"
        raise DataError(
            f"the annotations have the classes {format_truncated_list(sorted(names), 20)}, and {problem}; "
            f"choose the road with {format_road_value_hint('NAME')}"
        )
    return road_names, ignored
