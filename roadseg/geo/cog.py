"""Assembling a Cloud-Optimized GeoTIFF from tiles that are already compressed.

GDAL's COG driver can only copy a finished raster. Staging that raster, copying it and verifying the copy cost three
times as much as compressing it once, and much of that runs on one core. Here the worker threads compress the tiles,
and assembly only concatenates them. GDAL still encodes the georeferencing and the metadata.

The layout is the one in the documentation of GDAL's COG driver: a structural header, every image file directory (IFD),
and then the tiles from the smallest overview to the full resolution, each followed by its mask.
"""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from rasterio.io import MemoryFile

from roadseg.geo.gdal import allow_missing_georeferencing, create_gdal_env

TILE_PX = 512
MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**27  # offsets have 32 bits, and the IFDs need some of that range

_SHORT, _LONG, _LONG8 = 3, 4, 16
_FORMAT_BY_TYPE = {_SHORT: "H", _LONG: "I", _LONG8: "Q"}
_SIZE_BY_TYPE = {2: 1, _SHORT: 2, 12: 8}  # the types of the GeoTIFF fields: ASCII, SHORT and DOUBLE
_GEOTIFF_TAGS = {33550, 33922, 34264, 34735, 34736, 34737, 42112, 50844}  # with GDAL's metadata and the RPCs
_OVERVIEW_FLAG, _MASK_FLAG = 1, 4
_GRAY, _RGB, _TRANSPARENCY_MASK, _YCBCR = 1, 2, 4, 6  # photometric interpretations
_TILE_FRAME_BYTES = 4  # before a tile, its size; after it, a repeat of its last bytes


class Compression(IntEnum):
    """The TIFF codes of the supported tile encodings."""

    NONE = 1
    JPEG = 7
    DEFLATE = 8


class _Tag(IntEnum):
    SUBFILE_TYPE = 254
    WIDTH = 256
    HEIGHT = 257
    BITS_PER_SAMPLE = 258
    COMPRESSION = 259
    PHOTOMETRIC = 262
    SAMPLES_PER_PIXEL = 277
    PLANAR_CONFIGURATION = 284
    TILE_WIDTH = 322
    TILE_HEIGHT = 323
    TILE_OFFSETS = 324
    TILE_BYTE_COUNTS = 325


class Field(NamedTuple):
    """A TIFF field, with its values in little-endian order."""

    type: int
    value_count: int
    content: bytes


class TileExtent(NamedTuple):
    """The location of a compressed tile in the file that holds it until assembly."""

    offset: int
    size: int


@dataclass(frozen=True)
class Level:
    """The full resolution or an overview. Tiles are in row-major order, and `mask_tiles` is empty without a mask."""

    width: int
    height: int
    tiles: Sequence[TileExtent]
    mask_tiles: Sequence[TileExtent]


def encode_geotiff_fields(georeferencing: Mapping[str, Any], tags: Mapping[str, str]) -> dict[int, Field]:
    """Return the fields in which GDAL stores `georeferencing`, which are options of `rasterio.open`, and `tags`."""
    with create_gdal_env(), MemoryFile(ext=".tif") as memory:
        with allow_missing_georeferencing():
            template = memory.open("GTiff", 1, 1, 1, dtype="uint8", endianness="little", **georeferencing)
        with template:
            template.update_tags(**tags)
        content = memory.read()
    (ifd_offset,) = struct.unpack_from("<I", content, 4)
    (entry_count,) = struct.unpack_from("<H", content, ifd_offset)
    fields = {}
    for entry_offset in range(ifd_offset + 2, ifd_offset + 2 + 12 * entry_count, 12):
        tag, field_type, value_count, value_offset = struct.unpack_from("<HHII", content, entry_offset)
        if tag in _GEOTIFF_TAGS:
            size = value_count * _SIZE_BY_TYPE[field_type]
            start = value_offset if size > 4 else entry_offset + 8
            fields[tag] = Field(field_type, value_count, content[start : start + size])
    return fields


def assemble_cog(
    path: Path,
    levels: Sequence[Level],
    band_count: int,
    compression: Compression,
    geotiff_fields: Mapping[int, Field],
    read_tile: Callable[[TileExtent], bytes],
) -> None:
    """Write a COG of 8-bit samples, as a BigTIFF if its size requires that.

    Args:
        path: The file to write.
        levels: The full resolution, followed by the overviews in order of decreasing size.
        band_count: 1 for gray or 3 for RGB.
        compression: The encoding of the tiles. Mask tiles have one bit per pixel, and always use DEFLATE.
        geotiff_fields: The result of `encode_geotiff_fields`.
        read_tile: Returns the content of a tile.

    Raises:
        OSError: The file cannot be written.
    """
    offsets: dict[tuple[int, bool], list[int]] = {}  # relative to the end of the header
    data_size = 0
    for level_index, is_mask, tile in _iterate_tiles(levels):
        offsets.setdefault((level_index, is_mask), []).append(data_size + _TILE_FRAME_BYTES)
        data_size += tile.size + 2 * _TILE_FRAME_BYTES
    is_bigtiff = data_size > MAX_CLASSIC_TIFF_BYTES

    def encode_header(header_size: int) -> bytes:
        ifds = []
        # The image and its mask come first, then the overviews, and then the overviews of the mask.
        for level_index, is_mask in sorted(offsets, key=lambda key: (key[0] > 0, key[1], key[0])):
            ifd = _create_ifd(levels[level_index], level_index > 0, is_mask, band_count, compression)
            tile_offsets = [header_size + offset for offset in offsets[level_index, is_mask]]
            ifd[_Tag.TILE_OFFSETS] = _pack_field(_LONG8 if is_bigtiff else _LONG, tile_offsets)
            ifds.append(ifd)
        ifds[0].update(geotiff_fields)
        return _encode_header(ifds, is_bigtiff, has_mask=bool(levels[0].mask_tiles))

    with path.open("wb") as stream:
        stream.write(encode_header(header_size=len(encode_header(header_size=0))))
        for _, _, tile in _iterate_tiles(levels):
            content = read_tile(tile)
            stream.writelines((struct.pack("<I", len(content)), content, content[-_TILE_FRAME_BYTES:]))


def _iterate_tiles(levels: Sequence[Level]) -> Iterator[tuple[int, bool, TileExtent]]:
    """Yield each tile in file order, after the index of its level and whether it belongs to the mask."""
    for level_index, level in reversed(list(enumerate(levels))):
        for tile_index, tile in enumerate(level.tiles):
            yield level_index, False, tile
            if level.mask_tiles:
                yield level_index, True, level.mask_tiles[tile_index]


def _create_ifd(
    level: Level, is_overview: bool, is_mask: bool, band_count: int, compression: Compression
) -> dict[int, Field]:
    """Return every field of an IFD except the tile offsets."""
    subfile_type = _OVERVIEW_FLAG if is_overview else 0
    if is_mask:
        subfile_type |= _MASK_FLAG
        tiles, bits_per_sample, photometric = level.mask_tiles, [1], _TRANSPARENCY_MASK
        compression = Compression.DEFLATE
    else:
        color_model = _YCBCR if compression == Compression.JPEG else _RGB
        tiles, bits_per_sample, photometric = level.tiles, [8] * band_count, _GRAY if band_count == 1 else color_model
    return {
        _Tag.SUBFILE_TYPE: _pack_field(_LONG, [subfile_type]),
        _Tag.WIDTH: _pack_field(_LONG, [level.width]),
        _Tag.HEIGHT: _pack_field(_LONG, [level.height]),
        _Tag.BITS_PER_SAMPLE: _pack_field(_SHORT, bits_per_sample),
        _Tag.COMPRESSION: _pack_field(_SHORT, [compression]),
        _Tag.PHOTOMETRIC: _pack_field(_SHORT, [photometric]),
        _Tag.SAMPLES_PER_PIXEL: _pack_field(_SHORT, [len(bits_per_sample)]),
        _Tag.PLANAR_CONFIGURATION: _pack_field(_SHORT, [1]),
        _Tag.TILE_WIDTH: _pack_field(_SHORT, [TILE_PX]),
        _Tag.TILE_HEIGHT: _pack_field(_SHORT, [TILE_PX]),
        _Tag.TILE_BYTE_COUNTS: _pack_field(_LONG, [tile.size for tile in tiles]),
    }


def _pack_field(field_type: int, values: Sequence[int]) -> Field:
    return Field(field_type, len(values), struct.pack(f"<{len(values)}{_FORMAT_BY_TYPE[field_type]}", *values))


def _encode_header(ifds: Sequence[Mapping[int, Field]], is_bigtiff: bool, has_mask: bool) -> bytes:
    """Encode the signature, GDAL's structural metadata, the IFDs, and the values that do not fit in an IFD entry."""
    signature = b"II+\0\x08\0\0\0" if is_bigtiff else b"II*\0"
    count_format, offset_format = ("Q", "Q") if is_bigtiff else ("H", "I")
    offset_size = struct.calcsize(offset_format)
    entry = struct.Struct(f"<HH{offset_format}{offset_size}s")
    structure = (
        "LAYOUT=IFDS_BEFORE_DATA\nBLOCK_ORDER=ROW_MAJOR\nBLOCK_LEADER=SIZE_AS_UINT4\n"
        "BLOCK_TRAILER=LAST_4_BYTES_REPEATED\nKNOWN_INCOMPATIBLE_EDITION=NO\n "
    )
    if has_mask:
        structure += "MASK_INTERLEAVED_WITH_IMAGERY=YES\n"
    preamble = _pad_to_word(f"GDAL_STRUCTURAL_METADATA_SIZE={len(structure):06} bytes\n{structure}".encode())
    first_ifd_offset = len(signature) + offset_size + len(preamble)
    header = bytearray(signature + struct.pack(f"<{offset_format}", first_ifd_offset) + preamble)
    values_offset = first_ifd_offset
    values_offset += sum(struct.calcsize(count_format) + len(ifd) * entry.size + offset_size for ifd in ifds)
    values = bytearray()
    for ifd in ifds:
        header += struct.pack(f"<{count_format}", len(ifd))
        for tag, (field_type, value_count, content) in sorted(ifd.items()):
            inline_content = content
            if len(content) > offset_size:
                inline_content = struct.pack(f"<{offset_format}", values_offset + len(values))
                values += _pad_to_word(content)
            header += entry.pack(tag, field_type, value_count, inline_content)
        next_ifd_offset = 0 if ifd is ifds[-1] else len(header) + offset_size
        header += struct.pack(f"<{offset_format}", next_ifd_offset)
    return bytes(header + values)


def _pad_to_word(content: bytes) -> bytes:
    return content + bytes(len(content) % 2)
