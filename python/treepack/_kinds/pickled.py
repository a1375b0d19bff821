"""Values that every other kind refuses, pickled one by one. Both ends must ask for this."""

from __future__ import annotations

import functools
import io
import pickle
import sys
from typing import Any

import numpy as np

from treepack._kinds.kind import PICKLES, Kind, default_name, describe_class, parts, value_kind
from treepack.errors import PackError

PREFIX = "pickle:"
# A smaller buffer is copied into the pickle, and so comes back writable.
_LARGE_BUFFER = 4096


@functools.lru_cache(maxsize=1024)
def kind_of(cls: type) -> Kind:
    return KIND._replace(name=PREFIX + default_name(cls))


def tensor(index: int) -> Any:
    """Stored pickles name this function, and `_Unpickler` gives another in its place."""
    raise pickle.UnpicklingError("this pickle refers to the tensors of its frame")


class _Pickler(pickle.Pickler):
    """Leaves tensors to the codec: torch would copy the whole storage of each into the pickle."""

    root: object
    tensors: list[Any]
    tensor_classes: tuple[type, ...] = ()

    def reducer_override(self, value: Any) -> Any:
        is_tensor = type(value) in self.tensor_classes and value is not self.root
        if not is_tensor or not value.is_cpu or vars(value):
            return NotImplemented
        self.tensors.append(value)
        return tensor, (len(self.tensors) - 1,)


class _Unpickler(pickle.Unpickler):
    tensors: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, tensor.__name__):
            return self.tensors.__getitem__
        return super().find_class(module, name)


def _encode(value: object) -> Any:
    # A dict, since the arrays of a list would lie end to end, whatever alignment each needs.
    file, buffers = io.BytesIO(), dict[int, Any]()

    def is_kept_inside(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < _LARGE_BUFFER:
            return True
        buffers[len(buffers)] = np.frombuffer(raw, np.uint8)
        return False

    pickler = _Pickler(file, 5, buffer_callback=is_kept_inside)
    pickler.root, pickler.tensors = value, []
    if torch := sys.modules.get("torch"):
        pickler.tensor_classes = torch.Tensor, torch.nn.Parameter
    try:
        pickler.dump(value)
    except MemoryError:
        raise
    except Exception as error:
        raise PackError(
            f"cannot pack or pickle this {describe_class(type(value))} ({error}): "
            "call treepack.register with encode and decode hooks"
        ) from error
    return file.getvalue(), buffers, pickler.tensors


def _decode(state: Any) -> Any:
    pickled, buffers, tensors = parts(state, "pickle", bytes, dict, list)
    unpickler = _Unpickler(io.BytesIO(pickled), buffers=buffers.values())
    unpickler.tensors = tensors
    return unpickler.load()


KIND = value_kind(PREFIX, _encode, _decode, shared=True)._replace(feature=PICKLES)
