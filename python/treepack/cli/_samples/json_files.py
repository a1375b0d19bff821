"""The samples in JSON Lines, and in a file that is one JSON array."""

from __future__ import annotations

import collections
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from treepack.cli._samples import text
from treepack.errors import UnpackError

# The position in the file is checked once in this many samples.
_CHECK_EVERY = 256
_CHUNK = 64 << 10
# Whitespace includes the byte-order mark, since concatenated files have those in the middle.
_SPACE = re.compile("[ \t\r\n\ufeff]*")
# A token that ends within this many characters of the buffer's end may be incomplete, such as half
# of a number or of -Infinity. It is parsed again after more is read.
_MARGIN = 16
_UNFINISHED_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+\\?\Z', re.DOTALL)


def is_named(path: str, *suffixes: str) -> bool:
    """Whether `path` ends in one of `suffixes`, ignoring a compression suffix such as .gz."""
    stem, last = os.path.splitext(path.lower())
    return (stem if last in text.SUFFIXES else stem + last).endswith(suffixes)


def is_lines(path: str) -> bool:
    # Lines of bare strings or numbers could be any text file, so those need a JSON suffix.
    return is_named(path, ".json", ".jsonl", ".ndjson") or _first_character(path) in ("{", "[")


def is_one_array(path: str) -> bool:
    """Whether the file is one JSON array.

    JSON Lines may start with an array too, but that array ends on the first line, and more follow.
    """
    if _first_character(path) != "[":
        return False
    with text.opened(path) as (stream, _):
        scanner = _Scanner(stream)
        scanner.peek()
        first_line, has_objects = scanner.line(), False
        for count, item in enumerate(scanner.items()):
            has_objects |= type(item) is dict
            if count % _CHECK_EVERY == 0 and scanner.line() > first_line:
                return True
        if scanner.line() > first_line:
            return True
        if scanner.peek():
            return False
    if not is_named(path, ".jsonl", ".ndjson"):
        return True
    if has_objects:
        raise UnpackError(
            "it is one JSON array, but its name says JSON Lines: "
            "name it .json to make a sample of each item"
        )
    return False


def _first_character(path: str) -> str:
    """The file's first character that is not whitespace, or "" if there is none."""
    with text.opened(path) as (stream, _):
        try:
            while (character := stream.read(1)).isspace():
                pass
        except UnicodeError:
            return "\N{REPLACEMENT CHARACTER}"
    return character


def items(path: str, progress: Callable[[int], object]) -> Iterator[Any]:
    count = 0
    with text.opened(path, lambda: f" after item {count}") as (stream, file):
        scanner = _Scanner(stream)
        for count, item in enumerate(scanner.items(), 1):
            yield item
            if count % _CHECK_EVERY == 0:
                progress(file.tell())
        if scanner.peek():
            raise scanner.error("more follows the JSON array, and would be lost")


def lines(path: str, progress: Callable[[int], object]) -> Iterator[Any]:
    number = 0
    with text.opened(path, lambda: f" after line {number}") as (stream, file):
        for number, line in enumerate(stream, 1):
            if content := line.lstrip("\ufeff").rstrip():
                yield _parse(content, number)
            if number % _CHECK_EVERY == 0:
                progress(file.tell())


def _parse(line: str, number: int) -> Any:
    try:
        if not line.isascii():
            line.encode()
        return _DECODER.decode(line)
    except UnicodeEncodeError as error:
        raise UnpackError(f"line {number}, column {error.start + 1}: it is not UTF-8") from None
    except json.JSONDecodeError as error:
        if line.strip() == "{":
            raise UnpackError(
                f"line {number}: an object takes several lines; "
                "put each sample on its own line, or all of them in one array"
            ) from None
        cause = f"not one JSON value ({error.msg.removesuffix(' at')})"
        raise UnpackError(f"line {number}, column {error.colno}: {cause}") from None
    except (ValueError, RecursionError) as error:
        raise UnpackError(f"line {number}: {error}") from None


def _dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        repeated = collections.Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {repeated!r} is there twice")
    return entries


_DECODER = json.JSONDecoder(object_pairs_hook=_dict_without_duplicates)


class _Scanner:
    """Parses a JSON array item by item, through a buffer that holds little more than one item."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream, self._buffer, self._position = stream, "", 0
        # The line and the column, counted from 0, at which the buffer starts in the file.
        self._lines = self._columns = 0

    def peek(self) -> str:
        """The next character that is not space, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            self._position = space.end() if space else self._position
            if self._position < len(self._buffer) or not self._refill():
                return self._buffer[self._position : self._position + 1]

    def items(self) -> Iterator[Any]:
        self._take("[")
        if self.peek() == "]":
            self._take("]")
            return
        yield self._value()
        while self._take(",", "]") == ",":
            yield self._value()

    def line(self) -> int:
        return 1 + self._lines + self._buffer.count("\n", 0, self._position)

    def error(self, cause: str, position: int | None = None) -> UnpackError:
        self._position = self._position if position is None else position
        return UnpackError(f"line {self.line()}, column {self._column() + 1}: {cause}")

    def _column(self) -> int:
        line_break = self._buffer.rfind("\n", 0, self._position)
        return self._position + (self._columns if line_break < 0 else -line_break - 1)

    def _refill(self) -> bool:
        """Drop the parsed text, and read at least as much as remains. False at the file's end."""
        rest = self._buffer[self._position :]
        if more := self._stream.read(max(_CHUNK, len(rest))):
            self._lines, self._columns = self.line() - 1, self._column()
            self._buffer, self._position = rest + more, 0
        return bool(more)

    def _take(self, *expected: str) -> str:
        if not (found := self.peek()):
            raise self.error("the file is truncated: it ends inside a JSON array")
        if found not in expected:
            raise self.error(f"not valid JSON (Expecting {' or '.join(map(repr, expected))})")
        self._position += 1
        return found

    def _value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                is_cut = error.pos + _MARGIN > len(self._buffer)
                if (is_cut or _UNFINISHED_STRING.match(self._buffer, error.pos)) and self._refill():
                    continue
                cause = f"not valid JSON ({error.msg.removesuffix(' at')})"
                raise self.error(cause, error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self.error(str(error)) from None
            if end + _MARGIN <= len(self._buffer) or not self._refill():
                break
        try:
            self._buffer[self._position : end].encode()
        except UnicodeEncodeError as error:
            raise self.error("it is not UTF-8", self._position + error.start) from None
        self._position = end
        return value
