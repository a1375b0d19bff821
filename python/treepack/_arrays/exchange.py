"""The rules with which a library offers its DLPack C exchange table to the native module.

The table gives an array's address, shape and strides without running Python code, and makes arrays
from memory. It tells nothing else about an array, so the rules say how to read the rest, and which
arrays are *unusual*. Those go to the library's `describe`, as does any array on a device other than
CUDA's, and any for which a getter or the table raises a `RuntimeError` or a `BufferError`. So the
native module never refuses an array, and for an ordinary one it must find what `describe` would.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from treepack._arrays.library import Style

# Reads one property of an object. It is the name of an attribute, such as "dtype", the name of a
# method, such as "is_shared()", or a function of the object, which saves looking up a name.
Getter = str | Callable[[Any], Any]


class DtypeRules(NamedTuple):
    """The rules for the arrays of one dtype."""

    # The library's own object for the dtype, which is compared by identity.
    dtype: object
    # The format's name for the dtype.
    name: str
    # The style of a host array, indexed by its marks.
    styles: Sequence[Style]
    # An array is unusual if any of these getters gives a true value.
    unusual: Sequence[Getter]


class ExchangeRules(NamedTuple):
    """What the native module must know about a library's arrays besides their layout."""

    # The classes that the table is for, each with the marks that all its instances have.
    classes: Sequence[tuple[type, int]]
    # Getters, each with the mark that an array has if the getter gives a true value.
    marks: Sequence[tuple[Getter, int]]
    # The getter of an array's dtype. An array whose dtype is not in `dtypes` is unusual.
    dtype: Getter
    dtypes: Sequence[DtypeRules]
    # The getter of the object that keeps an array's memory alive, and that object's class.
    owner: Getter
    owner_class: type
    # The getters of where an owner's memory starts, and of its size in bytes. An array that is not
    # inside that memory is unusual. For owners of `owner_class`, these also replace `still_owns`.
    owner_address: Getter
    owner_size: Getter
    # A host array is unusual if any of these getters gives a true value for its owner.
    unusual_owner: Sequence[Getter]
    # The style of an array on a CUDA device, given its dtype, the device and its marks.
    device_style: Callable[[Any, int, int], Style]
