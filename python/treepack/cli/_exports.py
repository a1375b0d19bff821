"""Exporting a frame as the named arrays of a safetensors or `.npz` file."""

from __future__ import annotations

import json
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from treepack._native import Frame
from treepack._types.kind import describe_class
from treepack.cli._sources import FLOAT8
from treepack.cli._summary import summarise
from treepack.codec._view import View, view
from treepack.errors import PackError
from treepack.ragged import Ragged

_METADATA = "__metadata__"
_SAFETENSORS_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    **{
        f"{kind}{bits}": f"{kind[0].upper()}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{name: code for code, name in FLOAT8.items()},
}
_CHUNK = 8 << 20
# The largest sizes, in bytes, that each format's own reader accepts.
_MAX_SAFETENSORS_HEADER, _MAX_NPY_HEADER, _MAX_ZIP_NAME = 100_000_000, 10_000, 65_535
# An upper bound on the spaces that NumPy adds to a header.
_NPY_PADDING = 100
# Matches names that could be extracted outside the target folder: those with a leading slash, a
# drive letter, "..", or a backslash, which is a separator on Windows.
_ESCAPES_ARCHIVE = re.compile(r"^/|^[A-Za-z]:|(^|/)\.\. */|\\")


class Leaf(NamedTuple):
    path: str
    array: Any


Progress = Callable[[int], object]
Writer = Callable[[Frame, IO[bytes], Progress], int]


def _root(frame: Frame) -> Any:
    """A view of the frame, unless it has a torch dtype that packs two values into each byte."""
    # A view would return such a tensor as plain bytes, so look for the dtype in the summary.
    pending: list[Any] = [summarise(frame, limit=1 << 20, depth=100)]
    while pending:
        node = pending.pop()
        if isinstance(node, dict) and str(node.get("dtype")).endswith("_x2"):
            raise PackError(f"it holds a tensor of {node['dtype']}, which only torch has")
        if isinstance(node, dict | list):
            pending += node.values() if isinstance(node, dict) else node
    return view(frame)  # type: ignore[arg-type]


def _flatten(tree: Any) -> dict[str, Leaf]:
    leaves: dict[str, Leaf] = {}
    for steps, leaf in _leaves(tree):
        name = ".".join(steps) if steps else "arr_0"
        if name in leaves:
            raise PackError(f"its name, {name!r}, is that of {leaves[name].path} too", leaf.path)
        if "\0" in name or not _is_unicode(name):
            raise PackError("its name holds a character that cannot be stored", leaf.path)
        leaves[name] = leaf
    return leaves


def _is_unicode(text: str) -> bool:
    """Whether `text` can be encoded as UTF-8, which fails for a lone surrogate."""
    return text == text.encode(errors="replace").decode()


def _leaves(tree: Any) -> Iterator[tuple[tuple[str, ...], Leaf]]:
    pending: list[tuple[tuple[str, ...], str, Any]] = [((), "tree", tree)]
    while pending:
        steps, path, value = pending.pop()
        if isinstance(value, Ragged):
            for name in "offsets", "values":
                pending.append(((*steps, name), f"{path}.{name}", getattr(value, name)))
        elif isinstance(value, View) or (value is tree and isinstance(value, dict)):
            if steps and not len(value):
                raise PackError("an empty container has no arrays, and would be lost", path)
            entries: Any = value.items() if isinstance(value, Mapping) else enumerate(value)  # type: ignore[arg-type]
            for key, item in reversed(list(entries)):
                if type(key) not in (str, int):
                    raise PackError(f"a key must be a str or an int, not {key!r}", path)
                pending.append(
                    ((*steps, str(key)), f"{path}[{json.dumps(key, ensure_ascii=False)}]", item)
                )
        else:
            yield steps, Leaf(path, _array(value, path))


def _array(value: Any, path: str) -> Any:
    if type(value) in (np.ndarray, bool, int, float, complex) or isinstance(value, np.generic):
        array = np.asarray(value)
        if not array.dtype.hasobject:
            return array
        raise PackError("only a pickle could hold this array of objects, or this large int", path)
    found = "None" if value is None else f"a value stored as {describe_class(type(value))}"
    raise PackError(f"the target holds only arrays and numbers, and this is {found}", path)


def _safetensors(frame: Frame, file: IO[bytes], progress: Progress) -> int:
    """Write the format directly, since the safetensors library would copy all the data first."""
    tree = _root(frame)
    header: dict[str, Any] = {}
    if isinstance(tree, Mapping) and _METADATA in tree:
        tree, metadata = dict(tree.items()), tree[_METADATA]
        entries = metadata.items() if isinstance(metadata, Mapping) else [(None, None)]
        if not all(type(key) is type(value) is str for key, value in entries):
            raise PackError("metadata must be a dict of strings", f'tree["{_METADATA}"]')
        header[_METADATA] = dict(tree.pop(_METADATA))
        if not all(_is_unicode(key + value) for key, value in header[_METADATA].items()):
            raise PackError("it holds a character that cannot be stored", f'tree["{_METADATA}"]')
    # The format allows no padding, so put the largest item sizes first to keep every array aligned.
    leaves = sorted(_flatten(tree).items(), key=lambda entry: -entry[1].array.itemsize)
    end = 0
    for name, (path, array) in leaves:
        if (dtype := _SAFETENSORS_DTYPES.get(array.dtype.name)) is None:
            raise PackError(f"safetensors has no dtype {array.dtype}", path)
        start, end = end, end + array.nbytes
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_SAFETENSORS_HEADER:
        raise PackError(
            f"its names and metadata make a header of {len(text):,} bytes, "
            f"and safetensors opens at most {_MAX_SAFETENSORS_HEADER:,}"
        )
    file.write(len(text).to_bytes(8, "little") + text)
    for _, (_, array) in leaves:
        stored = array if array.dtype.byteorder != ">" else array.astype(array.dtype.newbyteorder())
        content = stored.ravel().view(np.uint8)
        for start in range(0, len(content), _CHUNK):
            progress(file.write(content[start : start + _CHUNK]))
    return len(leaves)


def _npz(frame: Frame, file: IO[bytes], progress: Progress) -> int:
    leaves = _flatten(_root(frame))
    for name, leaf in leaves.items():
        _check_member_name(name, leaves)
        _check_npy_dtype(leaf)
    # `np.savez` takes the names as keywords, so it could not store an array named "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, (_, array) in leaves.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
            progress(array.nbytes)
    return len(leaves)


def _check_member_name(name: str, leaves: dict[str, Leaf]) -> None:
    path = leaves[name].path
    if (size := len(f"{name}.npy".encode())) > _MAX_ZIP_NAME:
        cause = f"its name takes {size:,} bytes, and a zip archive allows {_MAX_ZIP_NAME:,}"
        raise PackError(cause, f"{path[:60]}...")
    if _ESCAPES_ARCHIVE.search(name):
        cause = "as a file in the archive, its name is absolute, or has a .. or a backslash"
        raise PackError(f"{cause}; try .safetensors", path)
    if other := leaves.get(f"{name}.npy"):
        raise PackError(f"numpy.load would give {path} for its name; try .safetensors", other.path)


def _check_npy_dtype(leaf: Leaf) -> None:
    path, array = leaf
    header = np.lib.format.header_data_from_array_1_0(array)
    # NumPy would write a dtype of another package as raw bytes, or by a name that it cannot read.
    try:
        round_trips = np.lib.format.descr_to_dtype(header["descr"]) == array.dtype
    except TypeError:
        round_trips = False
    if not round_trips:
        raise PackError(f".npz has no dtype {array.dtype}; try .safetensors", path)
    if len(repr(header)) + _NPY_PADDING > _MAX_NPY_HEADER:
        raise PackError("its dtype has too many fields for numpy.load to open", path)


# The writer for each extension of the destination. Each returns how many arrays it wrote.
WRITERS: dict[str, Writer] = {".safetensors": _safetensors, ".npz": _npz}
