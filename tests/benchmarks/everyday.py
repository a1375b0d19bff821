"""Trees that programs send every day: small, deep, textual, or made of objects. Each is seeded."""

import ast
import dataclasses
import enum
import inspect
import statistics
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple
from uuid import UUID

import numpy as np
import torch


class Speaker(enum.Enum):
    USER = "user"
    MODEL = "model"


@dataclasses.dataclass
class Completion:
    id: str
    prompt: list[int]
    temperature: float
    max_tokens: int
    speaker: Speaker


@dataclasses.dataclass(slots=True)
class Mention:
    start: int
    end: int
    label: str
    score: float


class Detection(NamedTuple):
    x: float
    y: float
    w: float
    h: float
    label: int


CLASSES = [Speaker, Completion, Mention, Detection]


def _chat(rng):
    texts = [" ".join(f"w{rank}" for rank in ranks) for ranks in rng.zipf(1.4, (6, 30))]
    turns = [{"role": ("model", "user")[at % 2], "content": it} for at, it in enumerate(texts)]
    return {"model": "small", "messages": turns, "temperature": 0.7, "stop": ["\n\n"], "n": 1}


def _completions(rng, count, tokens):
    prompts = rng.integers(30_000, size=(count, tokens)).tolist()
    return [Completion(f"r{at}", it, 0.5, at, Speaker.MODEL) for at, it in enumerate(prompts)]


def _mentions(rng):
    scores = rng.random(8000).tolist()
    return [Mention(at, at + 3, "ORG" if at % 2 else "PER", it) for at, it in enumerate(scores)]


def _detections(rng):
    return [Detection(*box, at % 80) for at, box in enumerate(rng.random((8000, 4)).tolist())]


def _datetimes(rng):
    offsets = rng.integers(10**13, size=10_000).tolist()
    return [datetime(2026, 1, 1, tzinfo=UTC) + timedelta(microseconds=it) for it in offsets]


def _dates(rng):
    offsets = rng.integers(20_000, size=10_000).tolist()
    return [date(1990, 1, 1) + timedelta(days) for days in offsets]


def _as_dicts(node):
    match node:
        case ast.AST():
            fields = {name: _as_dicts(child) for name, child in ast.iter_fields(node)}
            return {"type": type(node).__name__, **fields}
        case list():
            return list(map(_as_dicts, node))
        case str() | int() | float() | None:
            return node
    return repr(node)


def _config(rng, levels=5):
    if levels == 0:
        return (0.5, "auto", 12, None, True)[rng.integers(5)]
    return {f"k{key}": _config(rng, levels - 1) for key in rng.integers(10**6, size=4)}


def _cjk_documents(rng):
    points = rng.integers(0x4E00, 0x9FA5, (300, 1500), dtype="<u2")
    return [row.tobytes().decode("utf-16-le") for row in points]


def _images(rng):
    sizes = rng.integers(200_000, size=64).tolist()
    return [{"jpeg": rng.bytes(size), "label": size % 10} for size in sizes]


def _tensors(rng):
    lengths = rng.integers(1, 129, size=2000)
    return [torch.from_numpy(rng.integers(30_000, size=length)) for length in lengths]


class Tree(NamedTuple):
    build: object
    # The least speed-up on the fastest peer.
    target: float
    # What msgspec's typed decoder is told to expect.
    schema: object = None


TREES = {
    "tiny_dict": Tree(lambda _: {"op": "step", "id": 70_417, "done": False}, 1.05),
    "tiny_list": Tree(lambda _: [3, 0.25, "ok", None], 1.1),
    "chat": Tree(_chat, 1.2),
    "one_dataclass": Tree(lambda rng: _completions(rng, 1, 24)[0], 1.2, Completion),
    "dataclass_rows": Tree(lambda rng: _completions(rng, 4000, 8), 2, list[Completion]),
    "slotted_rows": Tree(_mentions, 1.5, list[Mention]),
    "namedtuple_rows": Tree(_detections, 1.5, list[Detection]),
    "datetimes": Tree(_datetimes, 1.5, list[datetime]),
    "dates": Tree(_dates, 1.2, list[date]),
    "uuids": Tree(lambda rng: [UUID(bytes=rng.bytes(16)) for _ in range(10_000)], 1.2, list[UUID]),
    "decimals": Tree(
        lambda rng: [Decimal(f"{cents}e-2") for cents in rng.integers(10**6, size=10_000)],
        1,
        list[Decimal],
    ),
    "syntax_tree": Tree(lambda _: _as_dicts(ast.parse(inspect.getsource(statistics))), 1.1),
    "config": Tree(_config, 1.15),
    "cjk_documents": Tree(_cjk_documents, 1),
    "vocabulary": Tree(lambda _: {("tok", "Ġtok")[n % 2] + str(n): n for n in range(50_000)}, 1.1),
    "encoded_images": Tree(_images, 1),
    "channels_last": Tree(lambda rng: np.moveaxis(rng.random((16, 224, 224, 3), "f4"), 3, 1), 1),
    "one_tensor": Tree(lambda rng: {"x": torch.from_numpy(rng.random((8, 64), "f4"))}, 1.5),
    "ragged_tensors": Tree(_tensors, 3),
}
