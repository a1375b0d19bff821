"""Detecting a file's format from its first bytes. Many files, like spaCy's, have no suffix."""

from __future__ import annotations

import re
from typing import NamedTuple

from treepack._native import MAGIC

_CONVERT = "; use `treepack convert`"
_UNPICKLE = ", which treepack never opens; if you trust it, load it in Python and use treepack.save"
_TORCH = f": it is a torch.save pickle{_CONVERT}"
# The magic number that is pickled at the start of a checkpoint from before torch 1.6.
_OLD_TORCH = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ\x00",
    # A Zstandard frame, or the skippable frame with which pzstd starts its output.
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "lz4": rb"\x04\x22\x4d\x18",
}
# The tags that start a msgpack map or array.
MSGPACK_CONTAINERS = frozenset([*range(0x80, 0xA0), *range(0xDC, 0xE0)])


class Format(NamedTuple):
    name: str
    # Appended to the error message when a command wants another format.
    hint: str = ""


def sniff(content: memoryview) -> Format:
    head = bytes(content[:128])
    if MAGIC.startswith(head[: len(MAGIC)]):
        return Format("treepack")
    if head.startswith(b"\x93NUMPY"):
        return Format("npy", f": it is a .npy array{_CONVERT}")
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        # Read the name of the zip's first member. In a torch checkpoint it is "<name>/data.pkl".
        name = bytes(content[30 : 30 + int.from_bytes(head[26:28], "little")])
        if name.endswith(b"/data.pkl"):
            return Format("torch", _TORCH)
        return Format("npz", f": it is a zip or .npz archive{_CONVERT}")
    # safetensors starts with a 64-bit length, then JSON. The length's low bytes can equal another
    # format's magic number, so this check must come before those below.
    if head[4:9] == b"\0\0\0\0{":
        return Format("safetensors", f": it is safetensors{_CONVERT}")
    if head.startswith(b"PAR1"):
        return Format("parquet", f": it is Parquet{_CONVERT}")
    if _OLD_TORCH in head[:32] and head.startswith(b"\x80"):
        return Format("old torch", _TORCH)
    if head.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return Format("pickle", f": it is a pickle{_UNPICKLE}")
    for compression, magic in _COMPRESSIONS.items():
        if re.match(magic, head):
            return Format(
                compression, f": it is compressed with {compression}; decompress it first"
            )
    if head.startswith((b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")):
        return Format("zlib", f": it looks like a .spacy file{_CONVERT}")
    if head.startswith(b"version https://git-lfs"):
        return Format("pointer", ": it is a Git LFS pointer; run `git lfs pull`")
    if head[0] in MSGPACK_CONTAINERS and not head.startswith((b"\x89PNG", b"\x89HDF")):
        return Format("msgpack", f"; if it is msgpack{_CONVERT.replace(';', ',')}")
    return Format("unknown")
