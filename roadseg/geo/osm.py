"""What OpenStreetMap's attributes say about a feature: whether it is a drivable surface road, and how wide it is."""

import re

from roadseg.geo.vector_io import Attributes

CLASS_ATTRIBUTES = ("highway", "fclass")  # OpenStreetMap's own, and that of Geofabrik's shapefiles
# The width of one carriageway of each drivable class. A divided road is two lines.
CLASS_WIDTHS_M = {
    "motorway": 11.0,
    "trunk": 10.0,
    "primary": 9.0,
    "secondary": 8.0,
    "tertiary": 7.0,
    **dict.fromkeys(("residential", "unclassified", "road", "unknown", "busway", "raceway"), 6.0),
    **dict.fromkeys(("motorway_link", "trunk_link", "primary_link", "secondary_link", "tertiary_link"), 5.0),
    "living_street": 5.0,
    "service": 4.0,
    **dict.fromkeys(("track", "cart_track", *(f"track_grade{grade}" for grade in range(1, 6))), 3.0),
}
# Other values by which OpenStreetMap data is recognized. Geofabrik's `fclass` also covers railways and buildings.
UNDRIVABLE_CLASSES = {
    *("footway", "cycleway", "path", "steps", "pedestrian", "bridleway", "corridor", "proposed", "construction"),
    *("rail", "tram", "subway", "light_rail", "river", "stream", "canal", "drain", "building"),
}
OTHER_LINE_KEYS = ("railway", "waterway", "power", "aerialway", "aeroway")
OTHER_POLYGON_KEYS = (*OTHER_LINE_KEYS, "building", "landuse", "natural", "leisure", "amenity")
FALSE_TEXTS = {"no", "n", "f", "false", "0", "0.0"}
LANE_WIDTH_M = 3.5
MIN_WIDTH_M, MAX_WIDTH_M = 1.5, 60.0  # a value outside this range is a tagging error
METERS_PER_FOOT = 0.3048
NUMBER = re.compile(r"(\d+(?:[.,]\d+)?)\s*(ft|feet|'(?![,\]]))?")


def get_road_class(attributes: Attributes) -> str | None:
    """Return the feature's `highway` or `fclass`. Of a list, as OSMnx writes for a merged edge, a drivable one."""
    value = next((attributes[name] for name in CLASS_ATTRIBUTES if name in attributes), "")
    classes = re.findall(r"\w+", str(value).lower())
    drivable_classes = [name for name in classes if name in CLASS_WIDTHS_M]
    return next(iter(drivable_classes or classes), None)


def has_known_class(attributes: Attributes) -> bool:
    """Return whether the feature's class is one of OpenStreetMap's. Other data uses these attribute names too."""
    road_class = get_road_class(attributes)
    return road_class in CLASS_WIDTHS_M or road_class in UNDRIVABLE_CLASSES


def find_other_key(attributes: Attributes, is_polygon: bool) -> str | None:
    """Return a key, such as `railway` or `building`, that marks the feature as something other than a road."""
    keys = OTHER_POLYGON_KEYS if is_polygon else OTHER_LINE_KEYS
    return next((key for key in keys if has_tag(attributes, key)), None)


def has_tag(attributes: Attributes, key: str) -> bool:
    """Return whether the feature has the attribute `key`, with a value that does not mean "no"."""
    return str(attributes.get(key, "no")).lower() not in FALSE_TEXTS


def estimate_width_m(attributes: Attributes) -> float | None:
    """Return the width of a road from its `width`, else from its `lanes`, else from its class if that is drivable."""
    for name, meters_per_unit in (("width", 1.0), ("lanes", LANE_WIDTH_M)):
        match = NUMBER.search(str(attributes.get(name, "")))
        if not match:
            continue
        number, feet = match.groups()
        width_m = float(number.replace(",", ".")) * (METERS_PER_FOOT if feet else meters_per_unit)
        if MIN_WIDTH_M <= width_m <= MAX_WIDTH_M:
            return width_m
    return CLASS_WIDTHS_M.get(get_road_class(attributes) or "")
