"""Messages that inference servers, simulators and their monitors exchange. Each is seeded."""

import dataclasses
import enum
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from uuid import UUID

import msgspec
import numpy as np
import torch

from benchmarks.everyday import Tree

VOCABULARY = 150_000
END_TOKENS = 151_643, 151_645


class Positional(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """msgspec's fastest form: no field names, no trailing defaults, no garbage collection."""


class Streaming(enum.Enum):
    WHOLE = 0
    DELTA = 1


class FinishReason(enum.IntEnum):
    STOP = 0
    LENGTH = 1
    ABORT = 2


class SamplingOptions(msgspec.Struct, omit_defaults=True):
    """Many fields, of which a request sets few."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: list[str] = msgspec.field(default_factory=list)
    stop_ids: list[int] = msgspec.field(default_factory=list)
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special: bool = True
    keep_stop_text: bool = False
    streaming: Streaming = Streaming.WHOLE
    all_stop_ids: set[int] = msgspec.field(default_factory=set)
    logit_bias: dict[int, float] | None = None
    allowed_ids: list[int] | None = None
    bad_words: list[str] | None = None
    extra: dict[str, Any] | None = None


class Attachment(Positional):
    modality: str
    digest: str
    offset: int
    length: int
    inputs: dict[str, np.ndarray]


class EngineRequest(Positional):
    request_id: str
    prompt: list[int]
    sampling: SamplingOptions
    arrived: float
    media: list[Attachment] | None = None
    adapter: str | None = None
    cache_salt: str | None = None
    rank: int | None = None
    client: int = 0
    wave: int = 0
    priority: int = 0
    trace: dict[str, str] | None = None


class TopLogprobs(NamedTuple):
    token_ids: np.ndarray
    values: np.ndarray
    ranks: np.ndarray


class SchedulerEvent(msgspec.Struct):
    kind: int
    at: float


class RequestOutput(Positional):
    request_id: str
    new_tokens: list[int]
    logprobs: TopLogprobs | None = None
    prompt_logprobs: TopLogprobs | None = None
    pooled: np.ndarray | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    events: list[SchedulerEvent] | None = None
    kv_transfer: dict[str, Any] | None = None
    trace: dict[str, str] | None = None
    cached_tokens: int = 0
    nans: int = 0


@dataclasses.dataclass
class SchedulerStats:
    running: int
    waiting: int
    step: int
    kv_usage: float
    prefix_queries: int
    prefix_hits: int


class EngineStep(Positional):
    engine: int = 0
    outputs: list[RequestOutput] = msgspec.field(default_factory=list)
    stats: SchedulerStats | None = None
    at: float = 0.0
    finished: set[str] | None = None
    wave_done: int | None = None


class Transition(NamedTuple):
    obs: np.ndarray
    action: int
    reward: float
    next_obs: np.ndarray
    done: bool


class TraceSpan(msgspec.Struct):
    trace: UUID
    span: bytes
    name: str
    start: datetime
    end: datetime
    attributes: dict[str, str | int | float | bool]


class Heartbeat(msgspec.Struct, array_like=True):
    worker: int
    load: float
    healthy: bool


CLASSES = [
    *(Streaming, FinishReason, SamplingOptions, Attachment, EngineRequest, TopLogprobs),
    *(SchedulerEvent, RequestOutput, SchedulerStats, EngineStep, Transition, TraceSpan, Heartbeat),
]


def _request_id(rng):
    return "chatcmpl-" + rng.bytes(16).hex()


def _request(rng, tokens, media=None):
    sampling = SamplingOptions(
        temperature=0.7,
        top_p=0.95,
        stop=["</s>"],
        max_tokens=512,
        streaming=Streaming.DELTA,
        all_stop_ids=set(END_TOKENS),
    )
    prompt = rng.integers(VOCABULARY, size=tokens).tolist()
    return EngineRequest(_request_id(rng), prompt, sampling, 1_700_000_000.25, media)


def _request_with_image(rng):
    """The patches of a 448 by 448 image take 2.4 MB."""
    patches = rng.random((1024, 1176), "f4").astype("f2")
    inputs = {"pixel_values": patches, "image_grid_thw": np.array([1, 32, 32])}
    return _request(rng, 300, [Attachment("image", rng.bytes(32).hex(), 14, 256, inputs)])


def _step(rng, requests):
    """One new token for each request. A few requests have just finished, or just started."""
    tokens = rng.integers(VOCABULARY, size=(requests, 1)).tolist()
    outputs = [RequestOutput(_request_id(rng), new_tokens) for new_tokens in tokens]
    for finished in outputs[7::29]:
        finished.finish_reason, finished.stop_reason = FinishReason.STOP, END_TOKENS[1]
    for started in outputs[11::31]:
        started.events = [SchedulerEvent(1, 12.5), SchedulerEvent(2, 12.75)]
        started.cached_tokens = 64
    stats = SchedulerStats(requests, 3, 12_345, 0.42, 1000, 640)
    return EngineStep(outputs=outputs, stats=stats, at=98_765.4321)


def _step_with_logprobs(rng):
    step = _step(rng, 32)
    for output in step.outputs[::2]:
        token_ids = rng.integers(VOCABULARY, size=(1, 6), dtype="i4")
        output.logprobs = TopLogprobs(token_ids, -rng.random((1, 6), "f4"), np.ones(1, "i4"))
    return step


def _transition(rng):
    return Transition(rng.random(4, "f4"), 1, 1.0, rng.random(4, "f4"), done=False)


def _metrics(rng):
    metrics = {"step": 1200}
    for group in "actor", "critic", "rollout", "timing", "reward":
        for statistic in "mean", "max", "min", "std", "loss", "grad_norm", "lr", "kl":
            metrics[f"{group}/{statistic}"] = rng.random()
    return metrics


def tool_call(_rng=None):
    arguments = {
        "origin": "SFO",
        "destination": "NRT",
        "dates": ["2027-01-04", "2027-01-18"],
        "passengers": {"adults": 2, "children": 0},
        "nonstop": True,
        "budget": None,
    }
    meta = {"progressToken": "abc123"}
    params = {"name": "search_flights", "arguments": arguments, "_meta": meta}
    return {"jsonrpc": "2.0", "id": 17, "method": "tools/call", "params": params}


def _trace_span(rng):
    start = datetime(2026, 12, 31, 6, microsecond=1234, tzinfo=UTC)
    end = start + timedelta(microseconds=998_865)
    attributes = {"model": "qwen3-8b", "prompt_tokens": 412, "ttft": 0.031, "stream": True}
    return TraceSpan(UUID(bytes=rng.bytes(16)), rng.bytes(8), "llm_request", start, end, attributes)


def _policy_action(rng):
    shapes = {"action": (8, 7), "logp": (8,), "value": (8,)}
    return {name: torch.from_numpy(rng.random(shape, "f4")) for name, shape in shapes.items()}


MESSAGES = {
    "llm_request_32": Tree(lambda rng: _request(rng, 32), 1, EngineRequest),
    "llm_request_2k": Tree(lambda rng: _request(rng, 2048), 1.5, EngineRequest),
    "llm_multimodal": Tree(_request_with_image, 0.95, EngineRequest),
    "llm_step_1": Tree(lambda rng: _step(rng, 1), 1, EngineStep),
    "llm_step_8": Tree(lambda rng: _step(rng, 8), 1, EngineStep),
    "llm_step_32": Tree(lambda rng: _step(rng, 32), 1.1, EngineStep),
    "llm_step_256": Tree(lambda rng: _step(rng, 256), 1.3, EngineStep),
    "llm_step_32_logprobs": Tree(_step_with_logprobs, 3.5, EngineStep),
    "rl_transition": Tree(_transition, 4, Transition),
    "metrics_40": Tree(_metrics, 1.2, Any),
    "tool_call": Tree(tool_call, 1.1, Any),
    "trace_span": Tree(_trace_span, 1, TraceSpan),
    "heartbeat": Tree(lambda _: Heartbeat(3, 0.42, healthy=True), 0.8, Heartbeat),
    "policy_action_tensors": Tree(_policy_action, 1.5, dict[str, torch.Tensor]),
}
