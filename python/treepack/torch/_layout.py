"""Which fields of a batch are ragged, and which are padded."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from numbers import Number
from typing import Any, NamedTuple


class Layout(NamedTuple):
    """How to collate one field. What is said of a field holds for the fields inside it."""

    # Whether its rows may differ in length. If not, it is collated as torch collates it.
    ragged: bool
    # What to pad with, if anything.
    fill: Any
    # The fields that `collate` names, at any depth: their fills, or None for a `Ragged`.
    named: Mapping[Hashable, Any]
    # Those of them that this batch has been found to have.
    met: set[Hashable]
    # The name that asked for this layout, if one did.
    asked_by: tuple[Hashable, ...] = ()

    @staticmethod
    def of(ragged: Any, pad: Any) -> Layout:
        names = [ragged] if isinstance(ragged, str) else ragged
        named = dict.fromkeys(names) if isinstance(names, Collection) else {}
        is_ragged = not isinstance(names, Collection) and bool(ragged)
        if not isinstance(pad, Mapping):
            _check_fill(0 if pad is None else pad)
            return Layout(is_ragged or pad is not None, pad, named, set())
        for name, fill in pad.items():
            if name in named:
                raise ValueError(f"the field {name!r} cannot be both ragged and padded")
            if fill is None:
                raise ValueError(f"pad needs a fill value for the field {name!r}, not None")
            _check_fill(fill)
        return Layout(is_ragged, None, named | dict(pad), set())

    def of_field(self, *names: Hashable) -> Layout:
        """A field of a named tuple has a position too."""
        for name in names if self.named else ():
            if name in self.named:
                self.met.add(name)
                fill = self.named[name]
                return Layout(True, fill, self.named, self.met, (name,))
        return self

    def check_all_met(self) -> None:
        for name in self.named:
            if name not in self.met:
                raise ValueError(
                    f"collate names the field {name!r}, which these samples lack, "
                    "or have among keys that differ"
                )


def _check_fill(fill: Any) -> None:
    if not (isinstance(fill, Number) or getattr(fill, "ndim", None) == 0):
        raise TypeError(f"pad is a fill value, or a dict of names and fill values, not {fill!r}")
