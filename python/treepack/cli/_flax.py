"""Reading Flax checkpoints, which are msgpack with extension types and chunked arrays."""

from __future__ import annotations

import math
from typing import Any

import msgpack
import numpy as np

from treepack.errors import UnpackError

# Flax's codes for its msgpack extension types.
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_CHUNKED = "__msgpack_chunked_array__"


def extension(code: int, data: bytes) -> Any:
    """Decode a Flax extension. Other programs use the same codes, so check the layout too."""
    try:
        fields = msgpack.unpackb(data)
    except (ValueError, msgpack.UnpackException):
        fields = None
    match fields:
        case [float(real), float(imaginary)] if code == _COMPLEX:
            return complex(real, imaginary)
        case [list(shape), str(name), bytes(content)] if code in (_ARRAY, _SCALAR):
            array = _array(shape, name, content)
            return array if code == _ARRAY else array[()]
    raise UnpackError(f"it holds msgpack extension type {code}, which only its writer knows")


def _array(shape: list[Any], name: str, content: bytes) -> Any:
    if not hasattr(np, name) and not name.startswith(("datetime64", "timedelta64")):
        import ml_dtypes  # noqa: F401 (importing it registers its dtypes with NumPy)
    try:
        dtype = np.dtype(name)
        if dtype.hasobject or math.prod(map(_size, shape)) * dtype.itemsize != len(content):
            raise ValueError("it does not have as many bytes as its shape needs")
        return np.frombuffer(content, dtype).reshape(shape)
    except (TypeError, ValueError) as error:
        raise UnpackError(f"a Flax array of dtype {name!r} is damaged ({error})") from None


def _size(size: Any) -> int:
    if type(size) is not int or size < 0:
        raise ValueError("its shape is not of sizes")
    return size


def unchunked(tree: Any) -> Any:
    """Rejoin the arrays of over 1 GiB, which Flax splits since msgpack's lengths have 32 bits."""
    holder = {"": tree}
    pending = [holder]
    while pending:
        parent = pending.pop()
        for key, value in parent.items():
            if type(value) is dict and value.get(_CHUNKED) is True:
                parent[key] = _joined(value)
            elif type(value) is dict:
                pending.append(value)
    return holder[""]


def _joined(chunked: dict[str, Any]) -> Any:
    try:
        shape, chunks = (
            [numbered[str(index)] for index in range(len(numbered))]
            for numbered in (chunked["shape"], chunked["chunks"])
        )
        return np.concatenate(chunks, casting="no").reshape(list(map(_size, shape)))
    except (KeyError, TypeError, ValueError) as error:
        raise UnpackError(f"a Flax array in chunks is damaged ({error})") from None
