"""The standard library's random generator."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from treepack._types.kind import Kind, checked_tuple, damaged, value_kind
from treepack.errors import PackError

_NAME = "random.Random"
# The version of the tuple that `Random.getstate` returns.
_VERSION = 3
# The state is the Mersenne Twister's 624 words, followed by its position among them.
_WORDS = 625


def _encode(generator: random.Random) -> Any:
    if extra := vars(generator).keys() - {"gauss_next"}:
        raise PackError(f"the generator's attribute {min(extra)!r} would be lost: delete it")
    _, words, gauss = generator.getstate()
    return np.array(words, np.uint32), gauss


def _decode(state: Any) -> random.Random:
    words, gauss = checked_tuple(state, _NAME, np.ndarray, None)
    if (words.dtype, words.shape) != (np.uint32, (_WORDS,)):
        raise damaged(_NAME)
    if gauss is not None and type(gauss) is not float:
        raise damaged(_NAME)
    generator = random.Random(0)
    # `setstate` checks that the position is in range.
    generator.setstate((_VERSION, tuple(words.tolist()), gauss))
    return generator


KINDS: dict[type, Kind] = {
    random.Random: value_kind(
        _NAME, _encode, _decode, feature="library values", shared=True, cost=lambda _: 4096
    )
}
