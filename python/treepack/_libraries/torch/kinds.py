"""The kinds of torch's random generators and version string, and those of `tensors.py`."""

from __future__ import annotations

import struct
from typing import Any

import torch
from torch.torch_version import TorchVersion

from treepack._libraries.torch import tensors
from treepack._types.kind import Kind, checked_tuple, cost_per_character, damaged, value_kind
from treepack._types.pieces import is_bytes
from treepack.errors import PackError

_GENERATOR, _VERSION = "torch.Generator", "torch.TorchVersion"
_DEVICES = "cpu", "cuda"
# A CPU generator is a Mersenne Twister of 624 words. Its state starts with the seed, the number of
# words left (plus one), whether it is seeded, and the position of the next word.
_STATE_HEADER = struct.Struct("=QiiQ")
_WORDS = 624


def _encode_generator(generator: Any) -> Any:
    if generator.device.type not in _DEVICES:
        raise PackError(f"cannot pack a generator on {generator.device}: pack its get_state()")
    return str(generator.device), generator.get_state().numpy()


def _decode_generator(state: Any) -> Any:
    device, stored = checked_tuple(state, _GENERATOR, str, None)
    if device.partition(":")[0] not in _DEVICES or not is_bytes(stored):
        raise damaged(_GENERATOR)
    generator, state_bytes = torch.Generator(device), stored.copy()
    if len(state_bytes) != len(generator.get_state()):
        raise damaged(_GENERATOR)
    if generator.device.type == "cpu":
        # torch checks `left` and `position` separately, but their sum could be past the last word.
        _, left, _, position = _STATE_HEADER.unpack_from(state_bytes)
        if position + left - 1 > _WORDS:
            raise damaged(_GENERATOR)
    return generator.set_state(torch.from_numpy(state_bytes))


def _decode_version(text: Any) -> Any:
    if type(text) is not str:
        raise damaged(_VERSION)
    return TorchVersion(text)


KINDS: dict[type, Kind] = {
    **tensors.KINDS,
    torch.Generator: value_kind(
        _GENERATOR,
        _encode_generator,
        _decode_generator,
        feature="library values",
        shared=True,
        cost=lambda _: 8192,
    ),
    TorchVersion: value_kind(
        _VERSION, str.__str__, _decode_version, feature="library values", cost=cost_per_character(4)
    ),
}
OTHER_KINDS = tensors.OTHER_KINDS
fallback_kind = tensors.fallback_kind
