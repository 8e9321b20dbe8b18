"""A file's content, whatever it is compressed with, and the name of a format that is not text."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import zlib
from typing import Any

MAX_BYTES = 4 << 30

_PACKED: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
}
_NOT_TEXT = {
    rb"\x93NUMPY": "a .npy file",
    rb"PK\x03\x04.{26}[^\0]{1,200}?\.npy": "an .npz file",
    rb"PK\x03\x04.{26}(\[Content_Types\]|_rels/|docProps/|xl/|mimetype)|\xd0\xcf\x11\xe0": (
        "a workbook or an office document"
    ),
    rb"PK\x03\x04": "a zip archive",
    rb".{257}ustar(\0| {2}\0)": "a tar archive",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    rb"\x04\x22\x4d\x18": "compressed with LZ4",
    rb"\x1f\x9d|\x5d\0\0.\0": "compressed with compress or lzma",
    b"|".join(_PACKED): "compressed twice",
    rb"PAR1\x15": "a Parquet file",
    rb"ARROW1\0|\xff{4}.{2}\0\0": "an Arrow file",
    rb"\x89HDF": "an HDF5 file",
    rb"SQLite format 3\0": "an SQLite database",
    rb"\x80[\x02-\x05]": "a pickle",
    rb"%PDF-\d": "a PDF",
    rb"\x89PNG|\xff\xd8\xff": "an image",
}


def read_bytes(path: str | os.PathLike[str], *, any_size: bool = False) -> bytes:
    """Returns a file's content, unpacked if it is gzip, bzip2 or xz, whatever its suffix.

    Args:
        path: A file or a pipe.
        any_size: Whether a file that is not compressed may exceed `MAX_BYTES`.
    """
    with open(path, "rb") as file:
        start = file.peek(10)
        unpack = next((fn for magic, fn in _PACKED.items() if re.match(magic, start)), None)
        if unpack is None and any_size:
            return file.read()
        _check_size(os.fstat(file.fileno()).st_size)
        content = io.BytesIO()
        try:
            source = unpack(file) if unpack else file
            while part := source.read(1 << 20):
                _check_size(content.tell() + len(part))
                content.write(part)
        except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise ValueError(
                f"it is compressed, but damaged or cut short ({error}). Copy it again."
            ) from None
    return content.getvalue()


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it holds more than {MAX_BYTES / 2**30:g} GiB. Give a part of it.")


def as_utf8(content: bytes) -> bytes:
    """Returns text as it is, or converted if it is marked as UTF-16. Other formats are refused."""
    for magic, name in _NOT_TEXT.items():
        if re.match(magic, content[:512], re.DOTALL):
            fix = "Unpack it" if re.search("archive|compressed", name) else "Save it as text"
            raise ValueError(f"it is {name}, not text. {fix} first.")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16").encode()
    return content


def open_text(content: bytes) -> io.TextIOWrapper:
    """Returns the lines of `as_utf8`'s result, each ending in a plain newline."""
    return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig")
