"""Hugging Face's tokenizer, processor and model outputs. Loaded when one is first met."""

from __future__ import annotations

import dataclasses
import importlib
import json
import re
from collections import OrderedDict
from typing import Any

from tokenizers import Encoding
from transformers import BatchEncoding, BatchFeature
from transformers.utils import ModelOutput

from treepack.registry import register

__all__: list[str] = []

# The one module that a frame can have imported. It needs torch, which tokenizers do not.
_COMMON_OUTPUTS = "transformers.modeling_outputs"
# From tokenizers 1.0 an `Encoding` has these alone, and no alignment.
_PLAIN_FIELDS = ("ids", "type_ids", "attention_mask")
_HAS_ALIGNMENT = hasattr(Encoding, "__setstate__")
# The ranges of a pair come in the order of a salted hash. A quote inside a token is escaped.
_SWAPPED_RANGES = re.compile(rb'(?<="sequence_ranges":\{)("1":\{[^}]*\}),("0":\{[^}]*\})')


def _encode_encoding(batch: Any) -> dict[str, Any]:
    encodings = batch.encodings
    return {
        "data": batch.data,
        "encodings": None if encodings is None else list(map(_to_json, encodings)),
        # A batch that has been through pickle has lost this attribute.
        "n_sequences": getattr(batch, "n_sequences", None),
    }


def _decode_encoding(state: dict[str, Any]) -> Any:
    stored = state["encodings"]
    encodings = None if stored is None else [_from_json(row) for row in stored]
    return BatchEncoding(state["data"], encodings, n_sequences=state["n_sequences"])


def _to_json(encoding: Any) -> bytes:
    """An `Encoding` has no setters: its own JSON is the only way to rebuild one."""
    if _HAS_ALIGNMENT:
        return _SWAPPED_RANGES.sub(rb"\2,\1", encoding.__getstate__())
    count = len(encoding)
    no_alignment = {
        "tokens": [""] * count,
        "words": [None] * count,
        "offsets": [[0, 0]] * count,
        "special_tokens_mask": [0] * count,
        "overflowing": [],
        "sequence_ranges": {},
    }
    fields = {name: getattr(encoding, name) for name in _PLAIN_FIELDS}
    return json.dumps(fields | no_alignment, separators=(",", ":")).encode()


def _from_json(stored: bytes) -> Any:
    if not _HAS_ALIGNMENT:
        fields = json.loads(stored)
        return Encoding._unpickle(*(fields[name] for name in _PLAIN_FIELDS))
    encoding = Encoding()
    encoding.__setstate__(stored)
    return encoding


def _encode_feature(batch: Any) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(batch).items() if name != "data"}
    return {"data": batch.data, "attributes": attributes}


def _decode_feature(state: dict[str, Any]) -> Any:
    batch = BatchFeature(state["data"])
    vars(batch).update(state["attributes"])
    return batch


def _encode_output(output: Any) -> dict[str, Any]:
    items = dict(output.items())
    attributes = {
        name: value for name, value in vars(output).items() if value is not items.get(name)
    }
    return {"class": _name_of(type(output)), "items": items, "attributes": attributes}


def _decode_output(state: dict[str, Any]) -> Any:
    # Built around the class's own methods: the frame chose it, so none of its code may run.
    cls = _output_class(state["class"])
    output: Any = OrderedDict.__new__(cls)
    for key, value in state["items"].items():
        OrderedDict.__setitem__(output, key, value)
    if dataclasses.is_dataclass(cls):
        vars(output).update((field.name, None) for field in dataclasses.fields(cls))
    vars(output).update(state["items"] | state["attributes"])
    return output


def _name_of(cls: type) -> str:
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}:{cls.__qualname__}"


def _output_class(name: str) -> Any:
    module = name.partition(":")[0]
    if module == _COMMON_OUTPUTS:
        importlib.import_module(_COMMON_OUTPUTS)
    # Newest first, so that a class defined again in a notebook hides the old one.
    classes = [ModelOutput]
    while classes:
        cls = classes.pop()
        if _name_of(cls) == name:
            return cls
        classes += type.__subclasses__(cls)
    raise ValueError(f"the ModelOutput class {name} is not loaded: import {module} first")


register(
    BatchEncoding,
    name="transformers.BatchEncoding",
    encode=_encode_encoding,
    decode=_decode_encoding,
)
register(
    BatchFeature, name="transformers.BatchFeature", encode=_encode_feature, decode=_decode_feature
)
register(
    ModelOutput,
    name="transformers.ModelOutput",
    encode=_encode_output,
    decode=_decode_output,
    subclasses=True,
)
