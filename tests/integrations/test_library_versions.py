"""Under a version whose internals we do not know, a library's values are exact or are refused."""

import copy
import datetime
import io
import types

import numpy as np
import pandas as pd
import pytest
import tokenizers
from dateutil import tz
from hypothesis import given, settings
from library_values import frames, series
from PIL import Image
from spacy.tokens import Doc
from spacy.vectors import Vectors
from spacy.vocab import Vocab
from strictest import assert_identical
from transformers import BatchEncoding

from support import strategies
from support.roundtrip import is_view_of, placed
from treepack import PackError, UnpackError, pack, unpack
from treepack._libraries import tokenizers as our_tokenizers
from treepack._libraries.pandas import private as pandas_private
from treepack._libraries.spacy import private as spacy_private


def on_path(is_private, function, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pandas_private, "IS_TESTED_VERSION", is_private)
        return function(value)


@settings(strategies.quick, max_examples=150)
@given(frames() | series)
def test_pandas_public_and_private_paths_read_each_other(value):
    for writer, reader in (False, False), (False, True), (True, False):
        assert_identical(on_path(reader, unpack, on_path(writer, pack, value)), value)


@pytest.mark.skipif(pd.__version__ < "3", reason="pandas 2 does not copy on write by default")
@pytest.mark.parametrize("is_private", [True, False])
def test_pandas_columns_are_views_or_can_be_assigned_to(is_private):
    days = pd.date_range("2020", periods=5000, tz="UTC")
    table = pd.DataFrame({"a": np.arange(5000), "b": days, "c": pd.array(range(5000))}, days)
    frame = placed(on_path(is_private, pack, table))
    assert is_view_of(on_path(is_private, unpack, frame)["a"].to_numpy(), frame)
    trees = [table, table["a"], table["b"]]
    unpacked = on_path(is_private, unpack, pack(trees))
    for back, expected in zip(unpacked, copy.deepcopy(trees), strict=True):
        back.iloc[0] = expected.iloc[0] = expected.iloc[2]
        assert_identical(back, expected)


@pytest.mark.parametrize("is_private", [True, False])
def test_spacy_vectors_and_span_groups(is_private, monkeypatch):
    monkeypatch.setattr(spacy_private, "HAS_VECTOR_CACHE", is_private)
    monkeypatch.setattr(spacy_private, "HAS_DOC_REFERENCE", is_private)
    doc = Doc(Vocab(), ["a", "b"])
    doc.vector = np.array([3, 4], "f4")
    doc.spans["all"] = [doc[:]]
    span = doc.char_span(0, 1, vector=np.array([0, 2], "f4"))
    doc, span, group = unpack(pack([doc, span, doc.spans["all"]]))
    assert (doc.vector.tolist(), doc.vector_norm) == ([3, 4], 5)
    assert (span.vector.tolist(), span.vector_norm) == ([0, 2], 2)
    assert group[0].text == "a b"


def test_spacy_vectors_keep_their_unused_rows_and_stay_a_view():
    vectors = Vectors(shape=(3, 2000))
    vectors.add("a", vector=np.ones(2000), row=1)
    frame = placed(pack(vectors))
    back = unpack(frame)
    assert is_view_of(back.data, frame)
    assert [back.add("b"), back.add("c"), back.is_full] == [0, 2, True]


class ListsEncoding(types.SimpleNamespace):
    """Has the pickle hooks of tokenizers 1.0, which transformers does not accept yet."""

    @staticmethod
    def _unpickle(*lists):
        return ListsEncoding(lists=lists)

    def __reduce__(self):
        return self._unpickle, self.lists

    def __len__(self):
        return len(self.lists[0])


def batch_of(encoding):
    return BatchEncoding({}, [encoding], n_sequences=1)


def test_an_encoding_goes_between_versions_of_tokenizers(monkeypatch):
    lists = [5, 6, 0], [0, 1, 0], [1, 1, 0]
    [old] = unpack(pack(batch_of(ListsEncoding(lists=lists)))).encodings
    assert (old.ids, old.type_ids, old.attention_mask) == lists
    frame = pack(batch_of(old))
    monkeypatch.setattr(tokenizers, "Encoding", ListsEncoding)
    assert unpack(frame).encodings[0].lists == lists


def test_an_unknown_encoding_is_refused(monkeypatch):
    with pytest.raises(PackError, match=r"pack dict\(batch\)"):
        pack(batch_of(ListsEncoding(lists=([5], [0], [1], ["a new field"]))))
    stored = our_tokenizers.to_json(tokenizers.Encoding())
    monkeypatch.setattr(tokenizers, "Encoding", object)
    with pytest.raises(UnpackError, match="upgrade treepack"):
        our_tokenizers.from_json(stored)


def test_a_dateutil_that_has_changed_its_internals(monkeypatch):
    local = tz.tzlocal()
    local._std_offset = local._dst_offset = datetime.timedelta(hours=1)
    frame = pack(local)
    del local._tznames
    with pytest.raises(PackError, match="this version of dateutil"):
        pack(local)
    monkeypatch.setattr(tz.tzlocal, "utcoffset", lambda *_: datetime.timedelta(0))
    with pytest.raises(UnpackError, match="this version of dateutil"):
        unpack(frame)


def palette_images():
    for mode in "RGB", "RGBA", "CMYK":
        image = Image.new("P", (2, 2))
        image.putpalette(bytes(range(24)), mode)
        yield image
    yield Image.new("P", (2, 2))
    yield Image.linear_gradient("L").convert("RGBA").quantize(4)
    Image.linear_gradient("L").convert("RGB").quantize(4).save(
        file := io.BytesIO(), "PNG", transparency=1
    )
    converted = Image.open(file)
    converted.convert("RGBA")
    yield converted


@pytest.mark.parametrize("image", list(palette_images()))
def test_a_palette_keeps_its_mode(image):
    back = unpack(pack(image))
    assert back.getpalette(None) == image.getpalette(None)
    assert back.im.getpalettemode() == image.im.getpalettemode()
