"""Writing missing roads as OpenStreetMap XML, for review in JOSM."""

from typing import Any
from xml.etree import ElementTree

MAX_WAY_NODE_COUNT = 2000  # the limit of OpenStreetMap's API
DEGREE_DECIMALS = 7  # the precision of OpenStreetMap's database


def format_osm_xml(collection: dict[str, Any]) -> bytes:
    """Convert the lines of a FeatureCollection to `highway=road` ways, with their properties as further tags.

    Negative ids mark the elements as new, and `upload="never"` makes JOSM refuse to upload the layer. Ways that share a
    position share its node.
    """
    node_ids: dict[tuple[str, str], str] = {}
    ways: list[ElementTree.Element] = []
    for feature in collection["features"]:
        geometry = feature["geometry"]
        lines = [geometry["coordinates"]] if geometry["type"] == "LineString" else geometry["coordinates"]
        for line in lines:
            positions = [(f"{x:.{DEGREE_DECIMALS}f}", f"{y:.{DEGREE_DECIMALS}f}") for x, y in line]
            ids = [node_ids.setdefault(position, str(-len(node_ids) - 1)) for position in positions]
            ids = [node_id for index, node_id in enumerate(ids) if not index or node_id != ids[index - 1]]
            for start in range(0, len(ids) - 1, MAX_WAY_NODE_COUNT - 1):
                way = ElementTree.Element("way")
                for node_id in ids[start : start + MAX_WAY_NODE_COUNT]:
                    ElementTree.SubElement(way, "nd", ref=node_id)
                for key, value in ({"highway": "road"} | feature["properties"]).items():
                    ElementTree.SubElement(way, "tag", k=key, v=str(value))
                ways.append(way)

    root = ElementTree.Element("osm", version="0.6", generator="roadseg", upload="never")
    for (longitude, latitude), node_id in node_ids.items():
        ElementTree.SubElement(root, "node", id=node_id, lat=latitude, lon=longitude)
    for number, way in enumerate(ways, len(node_ids) + 1):
        way.set("id", str(-number))
    root.extend(ways)
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))
