"""Pillow's images, stored as their pixels."""

from __future__ import annotations

import contextlib
import functools
import importlib
import pkgutil
from typing import Any

import numpy as np
import PIL
from PIL import Image, ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import iTXt
from PIL.TiffImagePlugin import IFDRational

from treepack._types.kind import Kind, checked_tuple, damaged, value_kind
from treepack._types.pieces import is_bytes
from treepack.errors import PackError

_NAME = "PIL.Image"
# The modes in which `Image.frombuffer` uses the pixels in place, without copying them.
_ZERO_COPY_MODES = "L", "P", "RGBX", "RGBA", "CMYK", "I;16", "I;16L", "I;16B"
_PALETTE_MODES = "RGB", "RGBA", "CMYK"


def _encode(image: Any) -> Any:
    # JPEGs are exempt: a phone's photo opens as a multi-frame JPEG (MPO), whose extra frames are
    # only a preview or a depth map.
    if not isinstance(image, JpegImageFile) and getattr(image, "is_animated", False):
        raise PackError(
            "the image has several frames, and only the current one would be kept: "
            "pack image.copy(), or a list of its frames"
        )
    # Call `tobytes` first: it loads a lazily opened image, which can change its mode and `info`.
    pixels = np.frombuffer(image.tobytes(), np.uint8)
    palette = None
    if image.mode in ("P", "PA") and (colors := image.getpalette(None)) is not None:
        palette = _palette_mode(image, colors), bytes(colors)
    return image.mode, image.size, pixels, palette, image.info, getattr(image, "filename", None)


def _palette_mode(image: Any, colors: list[int]) -> str:
    """The mode in which the image's palette reads as `colors`.

    `image.palette.mode` can be out of date: `convert` may add alpha to its source's palette.
    """
    for mode in getattr(image.palette, "mode", "RGB"), *_PALETTE_MODES:
        with contextlib.suppress(ValueError):
            if image.getpalette(mode) == colors:
                return mode
    raise PackError("the image's palette is not RGB, RGBA or CMYK: pack image.convert('RGB')")


@functools.cache
def _bits_per_pixel(mode: str) -> int:
    return len(Image.new(mode, (8, 1)).tobytes())


def _cost(state: Any) -> int:
    mode, size, *_ = checked_tuple(state, _NAME, str, tuple, None, None, dict, None)
    width, height = checked_tuple(size, _NAME, int, int)
    if mode not in Image.MODES or min(size) < 0:
        raise damaged(_NAME)
    # Pillow allocates an 8-byte pointer for each row, and 1 or 4 bytes for each pixel.
    return int(height * (8 + width * (1 if _bits_per_pixel(mode) <= 8 else 4)))


def _decode(cls: Any, state: Any) -> Any:
    mode, (width, height), pixels, palette, info, filename = state
    if not is_bytes(pixels) or len(pixels) != height * ((width * _bits_per_pixel(mode) + 7) // 8):
        raise damaged(_NAME)
    if len(pixels) and mode in _ZERO_COPY_MODES:
        image = Image.frombuffer(mode, (width, height), pixels, "raw", mode, 0, 1)
        image.readonly = int(not pixels.flags.writeable)
    else:
        # With a color of None, Pillow skips filling the new image.
        image = Image.new(mode, (width, height), None if len(pixels) else 0)
        image.frombytes(pixels)
    if palette is not None:
        palette_mode, colors = checked_tuple(palette, _NAME, str, bytes)
        if mode not in ("P", "PA") or palette_mode not in _PALETTE_MODES:
            raise damaged(_NAME)
        image.putpalette(colors, palette_mode)
        image.load()
    image.info = info
    if cls is not Image.Image:
        # Match what pickle gives: an image of its file format's class, with no open file.
        image.__class__, image.tile, image.fp = cls, [], None
    if filename is not None:
        image.filename = filename
    return image


def _encode_jpeg(image: Any) -> Any:
    """Also stores the JPEG's color components, without which the result could not be pickled."""
    state = _encode(image)
    return *state, getattr(image, "layers", len(image.getbands())), getattr(image, "layer", [])


def _jpeg_cost(state: Any) -> int:
    return _cost(state[:6] if type(state) is tuple and len(state) == 8 else state)


def _decode_jpeg(cls: Any, state: Any) -> Any:
    image = _decode(cls, state[:6])
    # Frames written before the feature "library values" have no components.
    components: Any = state[6:] or (len(image.getbands()), [])
    image.layers, image.layer = checked_tuple(components, _NAME, int, list)
    return image


@functools.cache
def _kind(cls: type) -> Kind:
    name = _NAME if cls is Image.Image else f"{cls.__module__}.{cls.__name__}"
    if issubclass(cls, JpegImageFile):
        decode = functools.partial(_decode_jpeg, cls)
        return value_kind(
            name, _encode_jpeg, decode, feature="library values", shared=True, cost=_jpeg_cost
        )
    return value_kind(
        name,
        _encode,
        functools.partial(_decode, cls),
        feature="more types",
        shared=True,
        cost=_cost,
    )


@functools.cache
def _plugin_modules() -> frozenset[str]:
    """Pillow's own modules for file formats. A frame can make us import only these."""
    modules = pkgutil.iter_modules(PIL.__path__, "PIL.")
    return frozenset(module.name for module in modules if module.name.endswith("ImagePlugin"))


def kind_of(cls: type) -> Kind | None:
    """The kind for a class that `Image.open` returns. Each file format has its own."""
    is_of_plugin = cls.__module__ in _plugin_modules()
    return _kind(cls) if is_of_plugin and issubclass(cls, ImageFile.ImageFile) else None


def kind_named(name: str) -> Kind | None:
    module, _, cls = name.rpartition(".")
    if module not in _plugin_modules():
        return None
    found = vars(importlib.import_module(module)).get(cls)
    return kind_of(found) if isinstance(found, type) else None


def _decode_ratio(state: Any) -> Any:
    terms = checked_tuple(state, "PIL.IFDRational", None, int)
    if type(terms[0]) not in (int, float) or not all(abs(term) < 1 << 1024 for term in terms):
        raise damaged("PIL.IFDRational")
    return IFDRational(*terms)


def _decode_text(state: Any) -> Any:
    return iTXt(*checked_tuple(state, "PIL.iTXt", str, None, None))


KINDS: dict[type, Kind] = {
    Image.Image: _kind(Image.Image),
    # These two occur in the `info` of photos and of PNG files.
    IFDRational: value_kind(
        "PIL.IFDRational",
        lambda ratio: (ratio.numerator, ratio.denominator),
        _decode_ratio,
        feature="more types",
    ),
    iTXt: value_kind(
        "PIL.iTXt",
        lambda text: (str.__str__(text), text.lang, text.tkey),
        _decode_text,
        feature="more types",
        cost=lambda state: 4 * len(checked_tuple(state, "PIL.iTXt", str, None, None)[0]),
    ),
}
