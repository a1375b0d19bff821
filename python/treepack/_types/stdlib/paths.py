"""pathlib's paths, stored as their text."""

from __future__ import annotations

from pathlib import PosixPath, PurePath, PurePosixPath, PureWindowsPath, WindowsPath

from treepack._types.kind import Kind, scalar_kind
from treepack.errors import PackError, UnpackError


def _encode_windows_path(path: PurePath) -> str:
    # Some Windows paths parse differently as text: the part "c:" would become a drive.
    text = str(path)
    if type(path)(text).parts != path.parts:
        raise PackError(f"the path with parts {path.parts} reads differently as text: {text!r}")
    return text


def _path_kind(cls: type[PurePath]) -> Kind:
    name = cls.__name__

    def decode(text: str) -> PurePath:
        try:
            return cls(text)
        except NotImplementedError:
            raise UnpackError(
                f"a {name} cannot be made on this system: the sender can pack a Pure{name}"
            ) from None

    encode = _encode_windows_path if issubclass(cls, PureWindowsPath) else str
    return scalar_kind(name, encode, decode, str, cost=8)


KINDS: dict[type, Kind] = {
    cls: _path_kind(cls) for cls in (PurePosixPath, PureWindowsPath, PosixPath, WindowsPath)
}
