# Editors show the docstrings in this file. Each is a copy of a doc comment in src/, and
# tests/manual/test_editors.py checks that the two agree.

import sys
from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, SupportsIndex, TypeAlias, TypeVar, Unpack, final

import numpy as np
from _typeshed import ReadableBuffer, WriteableBuffer
from numpy.typing import DTypeLike, NDArray
from typing_extensions import disjoint_base

from treepack._options import PackOptions, UnpackOptions

# NumPy's stubs declare the buffer protocol only from Python 3.12.
_Readable: TypeAlias = ReadableBuffer | NDArray[Any]
_Writable: TypeAlias = WriteableBuffer | NDArray[Any]
_Result = TypeVar("_Result")

__version__: str

# The codes and limits of src/constants.rs.
MAGIC: bytes
HEADER_SIZE: int
FRAME_ALIGNMENT: int
MAX_RANK: int
MAX_DTYPE_NESTING: int
CODECS: list[str]
NUMPY_SCALAR: int
NOWHERE: int
FEATURES: dict[str, int]
FLAVORS: dict[str, int]

def pack(
    tree: Any,
    *,
    checksum: bool = False,
    compress: str | None = None,
    stream: Any = None,
    allow_pickle: bool = False,
) -> bytes:
    """Pack `tree` into one frame of bytes, which records its own length.

    Whatever packs comes back equal and of the same type. Anything else raises `PackError`,
    with the path to the value.

    - `checksum`: add a CRC, which every full read checks.
    - `compress`: "lz4" or "zstd".
    - `stream`: the CUDA stream that produced the tree's device arrays.
    - `allow_pickle`: pickle the values that would be refused, and keep the identity of every
      object. The receiver must pass it too.
    """

def pack_into(
    tree: Any,
    buffer: _Writable,
    *,
    checksum: bool = False,
    compress: str | None = None,
    stream: Any = None,
    allow_pickle: bool = False,
) -> int:
    """Pack `tree` at the start of a writable buffer, and return the frame's size.

    If the frame does not fit, nothing is written, and `BufferTooSmallError.needed` has its size.
    A buffer that overlaps the tree's memory is refused. The options are those of `pack`.
    """

def pack_parts(
    tree: Any,
    *,
    checksum: bool = False,
    compress: str | None = None,
    stream: Any = None,
    allow_pickle: bool = False,
) -> list[memoryview]:
    """Pack `tree` as memoryviews whose concatenation is the frame, for `writev` or ZeroMQ.

    There are at most 1,024. Large arrays are borrowed, not copied, so do not change or resize
    them until the parts are sent. The options are those of `pack`.
    """

def unpack(
    buffer: _Readable | Frame,
    *,
    copy: bool = False,
    device: str = "cpu",
    stream: Any = None,
    trusted: bool = False,
    context: Any = None,
    max_size: int | None = None,
    allow_pickle: bool = False,
    arrays: Literal["numpy", "torch", "jax"] | None = None,
) -> Any:
    """Return the tree in the frame at the start of `buffer`. Its arrays are views of the buffer.

    A frame that is damaged, truncated or past a limit raises `UnpackError`.

    - `copy`: return writable arrays that own their memory.
    - `device`: where the arrays go: "cpu", "cuda", "cuda:N", or "source" for where they were.
    - `stream`: the CUDA stream that will use the arrays.
    - `trusted`: also rebuild unregistered records, such as dataclasses, and enums, if their
      module is already imported.
    - `context`: passed to the `decode` hooks that ask for it.
    - `max_size`: the most memory, in bytes, that the frame may decode to.
    - `allow_pickle`: open pickled values. This lets the frame run any code.
    - `arrays`: "numpy", "torch" or "jax", to return every array as that library's.
    """

def verify(buffer: Frame) -> None: ...
def check_options(**options: Any) -> None: ...
def allocate(size: int) -> Memory: ...
def draft(size: int) -> Memory: ...
def copy(destination: _Writable, source: _Readable) -> None: ...
def with_stream_lock(
    file: object, descriptor: int | None, many_writes: bool, write: Callable[[bool], _Result]
) -> _Result: ...
def forget_kinds() -> None: ...

@final
class Exchange:
    """A library's DLPack exchange table, and the rules for the arrays that it may be used for."""

    @staticmethod
    def open(capsule: object, rules: tuple[Any, ...]) -> Exchange | None:
        """None unless `capsule` holds an exchange table of a version that treepack knows."""

@final
class Native:
    @staticmethod
    def record(
        owner: type,
        label: str,
        *,
        names: tuple[str, ...],
        defaults: dict[str, Callable[[], Any]],
        constants: list[Any],
        slots: dict[str, Any],
        ignored: frozenset[str],
        cleared: list[str],
    ) -> Native: ...
    @staticmethod
    def enumeration(owner: type, label: str) -> Native: ...
    @staticmethod
    def flag(owner: type, label: str) -> Native: ...
    @staticmethod
    def time(owner: type) -> Native: ...
    @staticmethod
    def uuid(owner: type, safety: type) -> Native: ...
    @staticmethod
    def from_functions(
        label: str,
        encode: Callable[[Any], Any],
        decode: Callable[[Any], Any],
        state_class: type,
        *,
        invalid: type[Exception] | None = None,
        cost_per_character: int = 0,
    ) -> Native: ...
    def state_of(self, value: Any) -> Any: ...

@final
class Blank:
    """In the tree passed to `reserve`, a placeholder for an array to be written in place."""

    def __new__(cls, shape: SupportsIndex | Iterable[SupportsIndex], dtype: DTypeLike) -> Self: ...
    @property
    def _shape(self) -> tuple[int, ...]: ...
    @property
    def _dtype(self) -> np.dtype[Any]: ...

@final
class ByteSource:
    @staticmethod
    def open(
        path: str | PathLike[str], mmap: bool, writable: bool, guarded: bool
    ) -> ByteSource: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, error: object, traceback: object, /) -> None: ...
    @property
    def size(self) -> int: ...
    @property
    def map(self) -> memoryview: ...
    def offset_of(self, address: int) -> int | None: ...
    def read_into(self, requests: Sequence[tuple[int, _Writable]]) -> None: ...
    def prefetch(self, offset: int, size: int) -> None: ...
    def set_random_access(self, is_random: bool) -> None: ...

@final
class Frame:
    def __new__(cls, buffer: _Readable) -> Self: ...
    @staticmethod
    def of_parts(parts: Iterable[_Readable]) -> Frame: ...
    @staticmethod
    def read(file: ByteSource, offset: int, max_size: int | None) -> Frame: ...
    @staticmethod
    def measure(header: _Readable) -> int: ...
    @staticmethod
    def is_too_new(header: _Readable) -> bool: ...
    def checked(self) -> Frame: ...
    def unchecked(self) -> Frame: ...
    @property
    def size(self) -> int: ...
    @property
    def checksum(self) -> bool: ...
    @property
    def compress(self) -> str | None: ...
    if sys.platform == "linux":
        @staticmethod
        def of_sealed(descriptor: int) -> Frame: ...
        def fileno(self) -> int: ...

@final
class Memory:
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __len__(self) -> int: ...
    def finish(self) -> bytes: ...
    if sys.platform == "linux":
        @property
        def backing(self) -> Backing | None: ...

@final
class Plan:
    def __new__(cls, tree: Any, **options: Unpack[PackOptions]) -> Self: ...
    @staticmethod
    def compressing(tree: Any, **options: Unpack[PackOptions]) -> Plan: ...
    @property
    def size(self) -> int: ...
    def all_holes(self) -> tuple[bytes, list[Any]]: ...
    def begin(self, buffer: _Writable) -> None: ...
    def end(self, buffer: _Writable) -> bytes | None: ...
    def write_to(
        self, callback: Callable[[memoryview], object], whole: int = 0, lend: bool = False
    ) -> int: ...

_Span: TypeAlias = tuple[int, int, int]

@final
class Outline:
    def __new__(cls, buffer: Frame) -> Self: ...
    @property
    def root(self) -> _Span: ...
    def nbytes(self, spans: list[_Span]) -> int: ...
    def flatten(self, spans: list[_Span]) -> list[tuple[_Span, int, int]]: ...
    def describe(self, span: _Span) -> dict[str, Any]: ...
    def ragged(self, spans: list[_Span]) -> tuple[tuple[int, int], tuple[int, int]]: ...

@final
class Items:
    def __new__(cls, frame: _Readable | Frame, max_size: int | None) -> Self: ...
    def shared(self, index: int | None, allow_pickle: bool) -> Any: ...
    def __len__(self) -> int: ...
    def parts(self, index: int) -> tuple[Items | None, Items] | None: ...
    def leaf(self, index: int | None) -> Any: ...
    def keys(self) -> list[Any]: ...
    def check_size(self, size: int) -> None: ...
    def unpack(self, index: int | None, /, **options: Unpack[UnpackOptions]) -> Any: ...
    def select(self, start: int, step: int, count: int) -> Items: ...
    def under(self, keys: list[Any]) -> list[Items]: ...
    def numbers(self, scalars: bool = False) -> NDArray[Any] | None: ...
    def stack(self) -> tuple[NDArray[Any] | None, NDArray[np.int64]] | None: ...
    def nested(self) -> tuple[Items, NDArray[np.int64]] | None: ...
    def verify(self) -> None: ...
    def fields(self) -> tuple[Items, list[Items]] | None: ...
    def to_frame(self) -> tuple[bytes, int]: ...

@final
class Group:
    def __new__(cls, size: int, **options: Unpack[PackOptions]) -> Self: ...
    def add(self, sample: Any) -> bool | Plan: ...
    def frame(self, stored: int) -> tuple[bytes, int]: ...
    def release(self, stored: int) -> None: ...

@final
class Shard:
    def __new__(
        cls,
        source: ByteSource,
        offsets: _Readable,
        rows: _Readable,
        trailers: _Readable | None,
    ) -> Self: ...
    @property
    def groups(self) -> int: ...
    @property
    def fingerprint(self) -> int: ...
    def scan(self, row: int, limit: int, options: UnpackOptions | None) -> list[Any]: ...
    def verify(self, group: int) -> tuple[int, bool]: ...

@final
class Table:
    def __new__(cls, starts: list[int], opener: Callable[[int], Shard], max_open: int) -> Self: ...
    def sample(self, index: SupportsIndex, options: UnpackOptions | None) -> Any: ...
    def samples(self, indices: Iterable[Any], options: UnpackOptions | None) -> list[Any]: ...
    def gather(
        self, indices: Iterable[Any] | None, names: list[bytes] | None, max_size: int | None
    ) -> tuple[Frame, int]: ...
    def shard(self, number: int) -> Shard: ...

if sys.platform == "linux":
    MAX_PEERS: int
    def redeem(pool: int, index: int, stamp: int) -> Memory: ...
    def report_failure(text: str) -> None: ...
    def prepare_to_exit() -> None: ...
    def nameless_file(folder: str, flags: int, mode: int) -> int: ...
    def memory_file(name: str, flags: int) -> int: ...
    def seal(descriptor: int) -> None: ...
    @final
    class Backing:
        @property
        def address(self) -> int: ...
        @property
        def size(self) -> int: ...
        @property
        def channel(self) -> int: ...
        @property
        def is_current(self) -> bool: ...

    @final
    class Invitation:
        @property
        def serial(self) -> int: ...
        def settle(self, pid: int | None) -> None: ...
        def fileno(self) -> int: ...

    @final
    class Producer:
        def end(self, failure: str | None) -> None: ...

    @final
    class WakeSocket:
        def __new__(cls) -> Self: ...
        def fileno(self) -> int: ...
        def acknowledge(self) -> None: ...

    @final
    class Attempt:
        @staticmethod
        def to_send(
            handle: Endpoint, tree: Any, timeout: float | None, options: PackOptions
        ) -> Attempt: ...
        @staticmethod
        def to_receive(
            handle: Endpoint, timeout: float | None, options: UnpackOptions
        ) -> Attempt: ...
        def run(self) -> Any: ...
        def time_left(self) -> float | None: ...
        def wake_when_ready(self, socket: WakeSocket) -> None: ...
        def is_waiting_for_wake(self, socket: WakeSocket) -> bool: ...

    @final
    class Reservation:
        def __new__(
            cls, handle: Endpoint, tree: Any, block: bool, timeout: float | None
        ) -> Self: ...
        def __enter__(self) -> Any: ...
        def __exit__(self, kind: object, error: object, traceback: object, /) -> None: ...

    @disjoint_base
    class Endpoint:
        _pickle_defaults: tuple[bool, bool]
        def __new__(cls, *args: Any, **kwargs: Any) -> Self: ...
        def put(
            self,
            tree: Any,
            block: bool = True,
            timeout: float | None = None,
            *,
            checksum: bool = False,
            compress: str | None = None,
            stream: Any = None,
            allow_pickle: bool = False,
        ) -> None:
            """Pack `tree` straight into shared memory and queue it. It is copied on return.

            Waits while the channel is at its capacity, and raises `queue.Full` as `Queue.put`
            does. Raises `PackError` for a tree that does not pack, `EOFError` once the stream has
            ended and `MemoryError` past `max_bytes`. The other options are those of `pack`, and
            `allow_pickle` defaults to the channel's.
            """

        def get(
            self,
            block: bool = True,
            timeout: float | None = None,
            *,
            copy: bool = False,
            device: str = "cpu",
            stream: Any = None,
            trusted: bool = True,
            context: Any = None,
            max_size: int | None = None,
            allow_pickle: bool = False,
            arrays: Literal["numpy", "torch", "jax"] | None = None,
        ) -> Any:
            """Take the oldest message. Its arrays are writable views into shared memory.

            Waits for one, and raises `queue.Empty` as `Queue.get` does. Raises `ProducerError` or
            `PeerDiedError` once for each failure, after the messages from before it, and
            `EOFError` at the end of the stream. The other options are those of `unpack`, and
            `allow_pickle` defaults to the channel's.
            """

        def __iter__(self) -> Self: ...
        def __next__(self) -> Any: ...
        def qsize(self) -> int:
            """The number of messages that are queued."""

        def shutdown(self) -> None:
            """End the stream for every process. Queued messages can still be received."""

        def _create(
            self,
            path: Path | None,
            settings: tuple[int | None, int | None, int | None, bool],
            broadcast: tuple[bool, int | None],
            defaults: tuple[int, int],
        ) -> None: ...
        def _attach(self, id: int, descriptor: int | None, path: Path | None) -> None: ...
        def _subscribe(self, broadcast: Endpoint, latest: bool) -> None: ...
        def _check(self) -> None: ...
        def _get_frame(self, timeout: float | None) -> Memory: ...
        def _mark_unreachable(self, why: str) -> None: ...
        def _address(self) -> tuple[int, int, Path | None]: ...
        def _invite(self) -> Invitation: ...
        def _accept_invitation(self, invitation: int | None) -> None: ...
        def _report(self, failure: str) -> None: ...
        def _begin_producing(self) -> Producer: ...
        def _park(
            self, tree: Any, **options: Unpack[PackOptions]
        ) -> tuple[int, int, int] | bytes: ...
        def _discard_orphans(self) -> int: ...
        def _usage(self) -> dict[str, int]: ...
        def _close(self, failure: str | None, is_unwinding: bool) -> None: ...
