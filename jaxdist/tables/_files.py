"""A file's content, unpacked, and its text in blocks of whole lines."""

import io
import itertools
import os
import re
from collections.abc import Iterator

import filetype
import webencodings
from xopen import xopen

MAX_BYTES = 4 << 30
_MAX_LINE_MEBIBYTES, _KEPT_MEBIBYTES = 64, 256
_BLOCK_BYTES = 1 << 17
_ARRAYS = (b"\x93NUMPY", b"PK\x03\x04")  # These have no lines.
_AS_UTF8 = 'Save it as UTF-8 text, which Excel calls "CSV UTF-8".'


def read_bytes(path: str | os.PathLike[str], *, any_size: bool = False) -> bytes:
    """Returns the unpacked content of a file or a pipe, whatever its suffix.

    With `any_size`, lines may have any length, and so may a file that is not compressed.
    """
    with open(path, "rb") as file:
        parts, content = _mebibytes(file.fileno(), any_size), io.BytesIO()
        content.writelines(itertools.islice(parts, _KEPT_MEBIBYTES))
        # A large file is measured before it is kept, so that refusing it takes no memory.
        if file.seekable() and [len(part) for part in parts]:
            os.lseek(file.fileno(), 0, os.SEEK_SET)
            parts, content = _mebibytes(file.fileno(), any_size), io.BytesIO()
        content.writelines(parts)
    return content.getvalue()


def _mebibytes(descriptor: int, any_size: bool) -> Iterator[bytes]:
    stored, size, line, any_lines = os.fstat(descriptor).st_size, 0, 0, any_size
    limit = max(MAX_BYTES, stored * any_size)
    try:
        with open(descriptor, "rb", closefd=False) as raw, xopen(raw, "rb", threads=0) as file:
            while max(size, stored) <= limit and line <= _MAX_LINE_MEBIBYTES:
                if not (part := file.read(1 << 20)):
                    return
                any_lines |= not size and part.startswith(_ARRAYS)
                line = 0 if any_lines or b"\n" in part or b"\r" in part else line + 1
                size += len(part)
                yield part
    except Exception as error:  # Each compression has errors of its own.
        raise ValueError(f"it is damaged or cut short ({error}). Copy it again.") from None
    if max(size, stored) > limit:
        raise ValueError(f"it holds more than {MAX_BYTES / 2**30:g} GiB. Give a part of it.")
    raise ValueError(f"it has no line break in {_MAX_LINE_MEBIBYTES} MiB. Give each row a line.")


def _encoding(content: bytes) -> webencodings.Encoding:
    """Returns UTF-8, or UTF-16 if the text is marked so. A binary file is refused."""
    start, encoding = webencodings.decode(content[: 1 << 16], "utf-8")
    # Text may begin with a format's magic number, as the header "BMI" does with a bitmap's.
    kind = re.search("[\0-\x08\x0e-\x19]", start) and filetype.guess_extension(content)
    if kind or start.count("\0") > 1:
        what, fix = (f"a .{kind} file", "Unpack or convert it.") if kind else ("binary", _AS_UTF8)
        raise ValueError(f"it is {what}, not text. {fix}")
    return encoding


def as_utf8(content: bytes) -> bytes:
    """Returns text as it is, or converted if it is marked as UTF-16."""
    if _encoding(content) is webencodings.UTF8:
        return content
    return webencodings.decode(content, "utf-8", "strict")[0].encode()


def text_blocks(content: bytes) -> Iterator[tuple[int, str]]:
    """Yields whole lines, after the number of the first. A very long line comes alone."""
    parts = (content[i : i + _BLOCK_BYTES] for i in range(0, len(content), _BLOCK_BYTES))
    newlines, line, begun = io.IncrementalNewlineDecoder(None, translate=True), 1, ""
    try:
        texts, _ = webencodings.iter_decode(parts, _encoding(content), "strict")
        for text in map(newlines.decode, itertools.chain(texts, ["\n"])):
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise ValueError(f"line {line}: it has a NUL character. {_AS_UTF8}")
            last = text.rfind("\n") + 1
            first = text.find("\n") + 1 if begun else last
            begun += text[:first]
            for block in filter(None, (begun, text[first:last]) if first else ()):
                yield line, block
                line, begun = line + block.count("\n"), ""
            begun += text[last:]
    except UnicodeDecodeError:
        raise ValueError(f"it is not UTF-8 text. {_AS_UTF8}") from None
