"""Hugging Face's tokenizer, processor and model outputs."""

from __future__ import annotations

import dataclasses
import importlib
from collections import OrderedDict
from typing import Any

from transformers import BatchEncoding, BatchFeature
from transformers.utils import ModelOutput

from treepack._libraries.tokenizers import from_json, to_json
from treepack._types.kind import Kind, adapter_kind

# The only module of output classes that a frame can make us import. It is imported on demand,
# because it needs torch and a tokenizer's output does not.
_COMMON_OUTPUTS = "transformers.modeling_outputs"


def _encode_encoding(batch: Any) -> dict[str, Any]:
    encodings = batch.encodings
    return {
        "data": batch.data,
        "encodings": None if encodings is None else list(map(to_json, encodings)),
        # A batch that has been through pickle has lost this attribute.
        "n_sequences": getattr(batch, "n_sequences", None),
    }


def _decode_encoding(state: dict[str, Any]) -> Any:
    stored = state["encodings"]
    encodings = None if stored is None else [from_json(row) for row in stored]
    return BatchEncoding(state["data"], encodings, n_sequences=state["n_sequences"])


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
    # Bypass the class's own methods: the frame chose the class, so none of its code may run.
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
    # Search the newest subclasses first, so that a class redefined in a notebook wins.
    classes = [ModelOutput]
    while classes:
        cls = classes.pop()
        if _name_of(cls) == name:
            return cls
        classes += type.__subclasses__(cls)
    raise ValueError(f"the ModelOutput class {name} is not loaded: import {module} first")


KINDS: dict[type, Kind] = {
    BatchEncoding: adapter_kind("transformers.BatchEncoding", _encode_encoding, _decode_encoding),
    BatchFeature: adapter_kind("transformers.BatchFeature", _encode_feature, _decode_feature),
    ModelOutput: adapter_kind("transformers.ModelOutput", _encode_output, _decode_output),
}


def kind_of(cls: type) -> Kind | None:
    """Each model has its own subclass of `ModelOutput`, and so may a user's model."""
    return KINDS[ModelOutput] if issubclass(cls, ModelOutput) else None
