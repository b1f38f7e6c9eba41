"""PDF and TIFF files, in which all other pages keep their bytes."""

import io
import itertools
import re
import struct
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from keras_buckets.errors import ImageError, optional_module
from keras_buckets.formats import others
from keras_buckets.formats import tiff as tiff_format
from keras_buckets.formats.exif import Directories
from keras_buckets.formats.tiff import samples_of
from keras_buckets.rotation.turning.jpeg import encoded_like
from keras_buckets.rotation.turning.turn import ENCODED_AGAIN, Turn, packed

_FAXES, _JPEG, _RGB, _YCBCR = {2: "tiff_ccitt", 3: "group3", 4: "group4"}, 7, 2, 6
_LOSSLESS = (1, 5, 8, 32773, 32946, 34925, 50000)
_FAX_OPTIONS, _XMP, _ROWS, _STRIPS, _TILES = 292, 700, 278, (273, 279), (324, 325)
_TIED_TO_THE_PIXELS = {33550, 33922, 34264, 37724, 32932}  # Map coordinates, Photoshop's layers, and annotations.
_FEWEST_STRIPS = 16


def _with_update(data: bytes, pages: list[Any], trailer: Any) -> bytes:
    """The file with new versions of some pages appended, and their places in a table of the file's own kind.
    pdfium's update would hold each page's images again, and pypdf's loses the title and the author."""
    result, base, places = bytearray(data + b"\n"), data.index(b"%PDF-"), []
    before = int(re.findall(rb"startxref\s+(\d+)", data[data.rindex(b"startxref") :])[0])
    for page in sorted(pages, key=lambda page: page.objgen):
        places.append((*page.objgen, len(result) - base))
        result += b"%d %d obj\n%b\nendobj\n" % (*page.objgen, page.unparse(resolved=True))
    start, size = len(result) - base, int(trailer.Size)
    kept = b"".join(key.encode() + b" " + trailer[key].unparse() for key in ("/Root", "/Info", "/ID") if key in trailer)
    if data[base + before :].lstrip().startswith(b"xref"):
        rows = b"".join(b"%d 1\n%010d %05d n \n" % (number, place, version) for number, version, place in places)
        result += b"xref\n0 1\n0000000000 65535 f \n%btrailer\n<<%b/Size %d/Prev %d>>" % (rows, kept, size, before)
    else:
        places.append((size, 0, start))
        rows = b"".join(struct.pack(">BQH", 1, place, version) for _, version, place in places)
        index = b"".join(b"%d 1 " % each[0] for each in places)
        kept += b"/Type/XRef/W[1 8 2]/Index[%b]/Length %d" % (index, len(rows))
        result += b"%d 0 obj\n<<%b/Size %d/Prev %d>>\n" % (size, kept, size + 1, before)
        result += b"stream\n%b\nendstream\nendobj" % rows
    return bytes(result) + b"\nstartxref\n%d\n%%%%EOF\n" % start


def pdf(data: bytes, angles: list[int]) -> tuple[bytes, list[str]]:
    """Append the new rotations, so that signed bytes stay as they are. That cannot be done to an encrypted file."""
    pikepdf = optional_module("pikepdf", extra="pdf")
    with pikepdf.open(io.BytesIO(data), inherit_page_attributes=False) as document:
        if "/DocMDP" in document.Root.get("/Perms", ()):
            raise ImageError("it is certified, and any change to its pages would void the certificate")
        pages = list(itertools.compress(document.pages, angles))
        for page, angle in zip(pages, filter(None, angles), strict=True):
            page.rotate(angle, relative=True)
        if not document.is_encrypted and not document.get_warnings():
            return _with_update(data, [page.obj for page in pages], document.trailer), [""] * len(angles)
        if any("/ByteRange" in each for each in document.objects if isinstance(each, pikepdf.Dictionary)):
            raise ImageError("it is signed, and no change can be appended to it, since it is encrypted or damaged")
        document.save(file := io.BytesIO(), fix_metadata_version=False, encryption=document.is_encrypted)
    return file.getvalue(), ["saved anew, since it is encrypted or damaged"] * len(angles)


def _encoded(block: np.ndarray, page: Any, first: bytes) -> bytes:
    """A strip or tile in the page's own compression. `first` is the page's first one."""
    if page.compression == _JPEG:
        whole = page.jpegtables[:-2] + first[2:] if page.jpegtables else first
        mode = {1: "L", 3: "RGB", 4: "CMYK"}[block.shape[2]]
        image = Image.frombytes(mode, block.shape[1::-1], (~block if mode == "CMYK" else block).tobytes())
        with others.opened(io.BytesIO(whole), "JPEG") as original:
            return encoded_like(original, image, rgb=page.photometric == _RGB)
    if page.compression in _FAXES:
        image, file = Image.frombytes("1", block.shape[1::-1], packed(block, 1).tobytes()), io.BytesIO()
        fax = {_FAX_OPTIONS: page.tags.valueof(_FAX_OPTIONS, 0)} if page.compression == 3 else {}
        tags = {_ROWS: len(block)} | fax
        image.save(file, "TIFF", compression=_FAXES[page.compression], tiffinfo=tags)
        with others.opened(file, "TIFF") as written:
            (start,), (length,) = (written.tag_v2[tag] for tag in _STRIPS)  # type: ignore[attr-defined]
        data = file.getvalue()[start : start + length]
    else:
        if page.predictor != 1:
            block = tifffile.TIFF.PREDICTORS[page.predictor](np.ascontiguousarray(block), axis=1)
        whole_bytes = page.bitspersample == 8 * block.itemsize
        raw = block.astype(block.dtype.newbyteorder(page.parent.byteorder)) if whole_bytes else None
        rows = packed(block, page.bitspersample) if raw is None else raw.reshape(len(block), -1).view(np.uint8)
        data = bytes(tifffile.TIFF.COMPRESSORS[page.compression](rows))
    return bytes(imagecodecs.bitorder_encode(data)) if page.fillorder == 2 else data


def _replace_pixels(page: Any, file: io.BytesIO, turn: Turn) -> None:
    """Write the turned pixels where the old ones lay. Only what does not fit there is added at the file's end."""
    converted = page.photometric == _YCBCR and (page.compression != _JPEG or page.planarconfig == 2)
    if page.compression not in (*_LOSSLESS, *_FAXES, _JPEG) or converted or page.bitspersample not in (*range(17), 32):
        raise ImageError("its kind of compression or of samples cannot be written. Save it with LZW or Deflate")
    if any(tag in page.tags for tag in _TIED_TO_THE_PIXELS):
        raise ImageError("it has map coordinates, layers or annotations, which would no longer fit")
    samples, rooms = turn.pixels(samples_of(page)), list[list[int]]()
    height, width = samples.shape[:2]
    rows = -(-height // max(len(page.dataoffsets), _FEWEST_STRIPS) // 16) * 16 if _ROWS in page.tags else height
    rows, columns = (page.tilelength, page.tilewidth) if page.is_tiled else (rows, width)
    if page.is_tiled:
        samples = np.pad(samples, ((0, -height % rows), (0, -width % columns), (0, 0)), "edge")
    file.seek(page.dataoffsets[0])
    first, planes = file.read(page.databytecounts[0]), samples.shape[2] if page.planarconfig == 2 else 1
    places = itertools.product(np.split(samples, planes, 2), range(0, height, rows), range(0, width, columns))
    parts, starts = [_encoded(plane[y : y + rows, x : x + columns], page, first) for plane, y, x in places], []
    for start, length in sorted(zip(page.dataoffsets, page.databytecounts, strict=True)):
        rooms.append([rooms.pop()[0] if rooms and start - rooms[-1][1] < 4 else start, start + length])
    for part in parts:
        while rooms and rooms[0][0] + len(part) > rooms[0][1]:
            del rooms[0]
        starts.append(file.seek(rooms[0][0]) if rooms else file.seek(0, 2))
        file.write(part)
        if rooms:
            rooms[0][0] += len(part)
    file.seek(0, 2)
    for tag, values in zip(_TILES if page.is_tiled else _STRIPS, (starts, list(map(len, parts))), strict=True):
        page.tags[tag].overwrite(values, dtype="Q" if page.parent.is_bigtiff else "I", erase=False)
    if _ROWS in page.tags and not page.is_tiled:
        page.tags[_ROWS].overwrite(rows, dtype="I")


def tiff(data: bytes, turns: list[Turn]) -> tuple[bytes, list[str]]:
    """A thumbnail or a mask is turned with the page that it follows."""
    # tifffile would let a value that ends the file grow in place, over any strips that were added behind it.
    file, turn, notes = io.BytesIO(data + b"\0\0" * any(each.angle for each in turns)), turns[0], []
    of_pages = {page.offset: each for page, each in zip(tiff_format.pages(file), turns, strict=True)}
    directories = Directories(file)
    file.seek(0)
    with tifffile.TiffFile(file, is_lsm=False, is_scanimage=False, is_ndpi=False) as opened:
        for page in list[Any](opened.pages):
            turn = of_pages.get(page.offset, turn)
            for each in (page, *(page.pages or ())) if any(turn) else ():
                if turn.angle:
                    _replace_pixels(each, file, turn)
                if _XMP in each.tags:
                    each.tags[_XMP].overwrite(turn.xmp(each.tags[_XMP].astuple()[3]))
                turn.directory(directories, each.offset)
            if page.offset in of_pages:
                notes.append(ENCODED_AGAIN if turn.angle and page.compression == _JPEG else turn.note)
    return file.getvalue(), notes
