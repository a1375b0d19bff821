"""Reading trees from files of other formats, each with that format's own library."""

from __future__ import annotations

import contextlib
import io
import pickle
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from treepack._io import sources
from treepack.cli import _torch_values
from treepack.cli._libraries import reading, require
from treepack.cli._sniff import MSGPACK_CONTAINERS, sniff
from treepack.errors import UnpackError

_FORMATS = "not msgpack, .npy, .npz, safetensors, a torch checkpoint, JSON or Parquet"
# The limit on a .npy header. NumPy's default would refuse a dtype with a few hundred fields.
_MAX_HEADER = 16 << 20
# The dtypes that safetensors cannot return as NumPy arrays, each with its name in ml_dtypes.
FLOAT8 = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


class Source(NamedTuple):
    format: str
    # Lazy: the file's data is read only as this is iterated.
    trees: Iterator[Any]
    # A warning about content that the conversion drops.
    left_out: str | None = None


def open_trees(path: str, *, keep_metadata: bool) -> Source:
    found = sniff(sources.open_source(path).map)
    match found.name:
        case "npy":
            return Source(".npy", _npy(path))
        case "npz":
            return Source(".npz", _npz(path))
        case "msgpack":
            return Source("msgpack", _msgpack_file(path))
        case "zlib":
            return Source("msgpack in zlib", _msgpack_in_zlib(path))
        case "safetensors":
            return _safetensors(path, keep_metadata)
        case "torch" | "old torch":
            return Source("a torch checkpoint", _torch(path, is_zip=found.name == "torch"))
        case "treepack":
            raise UnpackError("this is a treepack file already; DST can be .safetensors or .npz")
    raise UnpackError(_FORMATS + found.hint)


@contextlib.contextmanager
def _reading_numpy(what: str) -> Iterator[None]:
    with reading(what):
        try:
            yield
        except ValueError as error:
            if "Header info length" in str(error):
                raise UnpackError(f"{what} has a header of over {_MAX_HEADER} bytes") from None
            if "Object arrays" in str(error) or "Python objects" in str(error):
                cause = "holds an object array, which is a pickle, and treepack never unpickles"
                raise UnpackError(f"{what} {cause}") from None
            raise


def _npy(path: str) -> Iterator[Any]:
    with _reading_numpy("the .npy file"):
        array = np.load(path, mmap_mode="r", allow_pickle=False, max_header_size=_MAX_HEADER)
    # Several np.save calls on one open file append arrays, of which np.load reads only the first.
    if extra := Path(path).stat().st_size - array.offset - array.nbytes:
        raise UnpackError(f"{extra} bytes follow the .npy array, and would be lost")
    yield np.asarray(array)


def _npz(path: str) -> Iterator[Any]:
    # `np.load` is not used: in an archive with the keys "a" and "a.npy", it returns the array of
    # "a" for both, since that array's member is named "a.npy".
    tree = {}
    with _reading_numpy("the .npz file"), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if not name.endswith(".npy"):
                raise UnpackError(f"{_FORMATS}: it is a zip archive that holds {name}")
        for member in archive.infolist():
            if (key := member.filename.removesuffix(".npy")) in tree:
                raise UnpackError(f"it holds two arrays named {key!r}, and one would be lost")
            with archive.open(member) as file:
                tree[key] = np.lib.format.read_array(file, max_header_size=_MAX_HEADER)
                if file.read(1):
                    raise UnpackError(f"bytes follow the array {key!r}, and would be lost")
    yield tree


def _torch(path: str, *, is_zip: bool) -> Iterator[Any]:
    torch = require("torch", "torch")
    if torch.__version__ < (2, 6):
        # In earlier versions, a crafted file could run code in spite of `weights_only`.
        raise ImportError(f"reading it safely needs torch 2.6 or later, not {torch.__version__}")
    builder = _torch_values.Builder()
    with (
        reading("the torch checkpoint"),
        torch.sparse.check_sparse_tensor_invariants(),
        torch.serialization.safe_globals(builder.allowed()),
        # torch warns about pickle protocols, which would clutter our one-line error.
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            # Mapping needs the path, but torch treats a path that ends in .safetensors as that
            # format. Such a checkpoint is passed as an open file instead.
            is_mapped = is_zip and not path.endswith(".safetensors")
            with open(path, "rb") as file:
                tree = torch.load(
                    path if is_mapped else file, "cpu", weights_only=True, mmap=is_mapped
                )
        except pickle.UnpicklingError as error:
            found = re.search(r"GLOBAL (\S+)", str(error))
            what = (
                "an object or a pickle protocol" if is_zip else "the format from before torch 1.6"
            )
            raise UnpackError(
                f"it holds {found[1] if found else what}, which torch reads only by running "
                "code; if you trust it, load it in Python and use treepack.save"
            ) from None
        tree = builder.finish(tree)
    yield tree


def _msgpack_file(path: str) -> Iterator[Any]:
    with open(path, "rb") as file:
        yield from _msgpack(file, Path(path).stat().st_size)


def _msgpack_in_zlib(path: str) -> Iterator[Any]:
    with reading("the zlib stream"):
        inflater = zlib.decompressobj()
        content = inflater.decompress(Path(path).read_bytes())
        if not inflater.eof or inflater.unused_data:
            raise ValueError("it does not end where the file does")
    if not content or content[0] not in MSGPACK_CONTAINERS:
        raise UnpackError(f"{_FORMATS}: it is something else, compressed with zlib")
    yield from _msgpack(io.BytesIO(content), len(content))


def _msgpack(file: IO[bytes], size: int) -> Iterator[Any]:
    require("msgpack")
    from treepack.cli import _flax
    from treepack.msgpack import _documents

    for tree in _documents(file, size, ext_hook=_flax.extension):
        # Most single bytes are valid msgpack scalars. If scalars were accepted at the top level,
        # almost any file would parse as a sequence of them.
        if not isinstance(tree, dict | list | np.ndarray | np.generic | complex):
            raise UnpackError(f"{_FORMATS}: what follows its first map or array is neither")
        yield _flax.unchunked(tree)


def _safetensors(path: str, keep_metadata: bool) -> Source:
    safetensors = require("safetensors")
    # safetensors rejects the whole header if it has one unknown dtype, which looks like damage.
    newer = f", or too new for safetensors {safetensors.__version__}"
    with (
        reading("the safetensors file", lambda: newer),
        safetensors.safe_open(path, "numpy") as file,
    ):
        metadata = dict(sorted((file.metadata() or {}).items()))
    if keep_metadata:
        return Source("safetensors", _tensors(path, {"__metadata__": metadata}))
    left_out = f"its metadata ({', '.join(metadata)}) is left out; --metadata keeps it"
    return Source("safetensors", _tensors(path, {}), left_out if metadata else None)


def _tensors(path: str, extra: dict[str, Any]) -> Iterator[Any]:
    safetensors = require("safetensors")
    with reading("the safetensors file"), safetensors.safe_open(path, "numpy") as file:
        dtypes = {key: file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
        for key, dtype in dtypes.items():
            if dtype.startswith(("F4", "F6_", "F8_")) and dtype not in FLOAT8:
                raise UnpackError(f"{key} has dtype {dtype}, which NumPy cannot hold")
        if "BF16" in dtypes.values():
            require("ml_dtypes")
        float8 = _float8_tensors(path) if FLOAT8.keys() & dtypes.values() else {}
        tree = {key: float8[key] if key in float8 else file.get_tensor(key) for key in dtypes}
    yield tree | extra


def _float8_tensors(path: str) -> dict[str, Any]:
    ml_dtypes = require("ml_dtypes")
    return {
        key: np.ndarray(raw["shape"], getattr(ml_dtypes, FLOAT8[raw["dtype"]]), raw["data"])
        for key, raw in require("safetensors").deserialize(Path(path).read_bytes())
        if raw["dtype"] in FLOAT8
    }
