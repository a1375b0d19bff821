"""A packed tree that travels through pickle as one buffer."""

from __future__ import annotations

import pickle
from typing import Any, SupportsIndex, Unpack

from treepack import _native, codec
from treepack._options import PackOptions, UnpackOptions, with_options_of

__all__ = ["Packed"]


class Packed:
    """A tree, packed now, that pickles as one frame: out of band under protocol 5.

    Use it as an argument or a result in Dask, Ray and process pools. It takes the options of
    `pack`, and never changes: the arrays that `unpack` gives are read-only unless `copy=True`.
    """

    __slots__ = ("__weakref__", "_frame")

    @with_options_of(_native.pack)
    def __init__(self, tree: Any, **options: Unpack[PackOptions]) -> None:
        frame = codec.pack(tree, **options)
        self._frame = memoryview(frame)

    def unpack(self, **options: Unpack[UnpackOptions]) -> Any:
        """The tree. Takes the options of `treepack.unpack`."""
        return codec.unpack(self._frame, **options)

    def view(self, *, max_size: int | None = None) -> Any:
        """A lazy view of the tree, as `treepack.view` gives."""
        return codec.view(self._frame, max_size=max_size)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if int(protocol) >= 5:
            return _from_frame, (pickle.PickleBuffer(self._frame),)
        owner = self._frame.obj
        whole = type(owner) is bytes and len(owner) == len(self._frame)
        return _from_frame, (owner if whole else self._frame.tobytes(),)

    def __sizeof__(self) -> int:
        # Dask decides by this what to move and what to spill.
        return object.__sizeof__(self) + len(self._frame)

    def __repr__(self) -> str:
        return f"Packed({len(self._frame):,} bytes)"


# Stored pickles name this function.
def _from_frame(frame: Any) -> Packed:
    packed = Packed.__new__(Packed)
    packed._frame = memoryview(frame).cast("B").toreadonly()
    return packed
