"""The vector formats that roadseg reads. This module is separate from the reader, which is slow to import."""

ROAD_WIDTH_M = 4.0  # of a line without OpenStreetMap attributes, by SpaceNet's convention
VECTOR_FORMATS = {
    ".geojson": "GeoJSON",
    ".json": "GeoJSON",
    ".gpkg": "GeoPackage",
    ".shp": "Shapefile",
    ".fgb": "FlatGeobuf",
    ".kml": "KML",
    ".kmz": "KMZ",
    ".osm": "OpenStreetMap XML",
    ".pbf": "OpenStreetMap PBF",
}
VECTOR_SUFFIXES = set(VECTOR_FORMATS)
VECTOR_FORMAT_LIST = ", ".join(dict.fromkeys(VECTOR_FORMATS.values()))


def format_unsupported_vector(path: str) -> str:
    """Return the error message for a file whose suffix is not that of a supported vector format."""
    return f"{path} is not in a vector format that roadseg reads; convert it to one of {VECTOR_FORMAT_LIST}"
