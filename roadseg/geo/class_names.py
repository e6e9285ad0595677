"""Whether the name of a class, a layer or a file denotes roads."""

import re

CENTERLINE_NOUNS = {"centerline", "centreline"}  # of roads, unless another noun says otherwise
ROAD_NOUNS = {"road", "street", "highway", "roadway", "carriageway", "roadlink", *CENTERLINE_NOUNS}
# Unlike "lake" or "forest", these are rare in the names of towns.
TECHNICAL_NOUNS = {
    *("sidewalk", "footpath", "footway", "cycleway", "walkway", "rail", "railway", "railroad", "tramway"),
    *("powerline", "pipeline", "parcel", "contour", "marking"),
    *("waterway", "watercourse", "coastline", "flowline", "hydrography", "linearwater"),
}
OTHER_NOUNS = {
    *TECHNICAL_NOUNS,
    *("background", "building", "roof", "house", "parking", "car", "vehicle", "trail", "ferry"),
    *("power", "fence", "boundary", "water", "river", "stream", "canal", "ditch", "lake"),
    *("vegetation", "tree", "forest", "grass", "field", "landuse", "aoi", "node"),
}
# With one of these, a road noun names something else: "not road", "road marking".
EXCLUDING_WORDS = {
    *("no", "non", "not", "off", "rail", "marking", "sign", "light", "lamp", "furniture", "tree", "parking"),
    *("name", "node", "boundary", "aoi"),
}
GENERIC_WORDS = {"line", "polyline", "network", "layer", "osm", *CENTERLINE_NOUNS}


def split_name(name: str) -> set[str]:
    """Return the words of `name` in lower case, with a final "s" removed. A change of case separates words."""
    return {word if word.endswith("ss") else word.removesuffix("s") for word in _find_words(name)}


def _find_words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def is_road_name(name: str) -> bool:
    """Return whether `name` denotes roads, as `Streets` and `dirt_road` do, and `railroads` and `non-road` do not."""
    words = split_name(name)
    road_nouns = ROAD_NOUNS - CENTERLINE_NOUNS if words & OTHER_NOUNS else ROAD_NOUNS
    return bool(words & road_nouns) and not words & EXCLUDING_WORDS


def is_other_name(name: str) -> bool:
    """Return whether `name` denotes something that is known not to be a road."""
    return bool(split_name(name) & OTHER_NOUNS) and not is_road_name(name)


def find_other_layer_nouns(name: str) -> set[str]:
    """Return the nouns by which the name of a layer denotes other features than roads.

    A layer may also be named for a town, such as `salt_lake_city`. So a noun counts only if it is technical
    (`rail_2020`), plural (`county_rivers`), or the only specific word (`river_lines`).
    """
    if is_road_name(name):
        return set()
    words = split_name(name)
    specific_words = words - GENERIC_WORDS
    plural_words = words - _find_words(name)
    nouns = (words & TECHNICAL_NOUNS) | plural_words | (specific_words if len(specific_words) == 1 else set())
    return nouns & OTHER_NOUNS
