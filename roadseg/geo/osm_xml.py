"""Rewriting OpenStreetMap XML, as the Overpass API and editors save it, to the form that GDAL reads."""

from xml.etree import ElementTree

from roadseg.errors import DataError
from roadseg.files import resolve_gdal_path

MAX_SORTED_BYTES = 32 * 2**20  # parsing takes 15 times as much memory; larger extracts come from tools that sort them


def sort_osm_xml(path: str) -> bytes:
    """Return the bounds, nodes and ways of a file, in that order and without deleted elements.

    GDAL silently drops a way whose nodes follow it or are inlined, and keeps one that an editor has deleted.

    Raises:
        DataError: The XML is malformed, or its ways have no coordinates.
    """
    try:
        root = ElementTree.fromstring(resolve_gdal_path(path).read_bytes())
    except ElementTree.ParseError as error:
        raise DataError(f"{path} cannot be read as XML ({error}); copy or export it again") from error
    elements = [item for item in root if item.get("action") != "delete" and item.get("visible") != "false"]
    nodes = {item.get("id"): item for item in elements if item.tag == "node"}
    ways = {item.get("id"): item for item in elements if item.tag == "way"}
    for way in ways.values():
        for reference in way.iterfind("nd[@lat][@lon]"):
            node_id = reference.attrib.setdefault("ref", str(-len(nodes) - 1))
            nodes[node_id] = ElementTree.Element(
                "node", id=node_id, lat=reference.get("lat", ""), lon=reference.get("lon", "")
            )
    if ways and not nodes:
        raise DataError(f"{path} has ways but none of their nodes; in an Overpass query, use 'out geom'")
    bounds = root.findall("bounds")
    result = ElementTree.Element("osm", version="0.6")
    result.extend(bounds if len(bounds) == 1 else [])  # an editor lists each download, and GDAL would take only one
    result.extend([*nodes.values(), *ways.values()])
    return bytes(ElementTree.tostring(result, "utf-8", xml_declaration=True))
