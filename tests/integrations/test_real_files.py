"""Published files convert, and compare equal with what their own libraries read."""

import huggingface_hub
import pytest
import safetensors.numpy
import spacy
import srsly
import torch
from spacy.tokens import DocBin

import treepack
import treepack.msgpack
from support.compare import assert_same
from treepack.cli import main


def converted(source, folder):
    destination = str(folder / "converted.tpk")
    assert main(["convert", "--checksum", str(source), destination]) == 0
    assert main(["verify", destination]) == 0
    assert main(["inspect", destination]) == 0
    return treepack.load(destination)


@pytest.mark.timeout(600)
def test_minilm_weights(tmp_path):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    source = huggingface_hub.hf_hub_download(model, "model.safetensors")
    expected = dict(sorted(safetensors.numpy.load_file(source).items()))
    assert len(expected) > 100
    assert_same(converted(source, tmp_path), expected)


@pytest.mark.parametrize(
    "name",
    [
        *(f"{component}/model" for component in ("ner", "parser", "senter", "tagger", "tok2vec")),
        "attribute_ruler/patterns",
        "lemmatizer/lookups/lookups.bin",
        "tokenizer",
        "vocab/key2row",
    ],
)
def test_spacy_pipeline_files(en_core_web_sm, tmp_path, name):
    source = en_core_web_sm / name
    tree = converted(source, tmp_path)
    assert_same(tree, srsly.read_msgpack(source))
    assert treepack.msgpack.dumps(tree) == source.read_bytes()


def test_a_spacy_corpus(en_core_web_sm, tmp_path):
    doc = spacy.load(en_core_web_sm)("Ada Lovelace wrote the first program in London.")
    DocBin(docs=[doc]).to_disk(tmp_path / "train.spacy")
    tree = converted(tmp_path / "train.spacy", tmp_path)
    assert {"Lovelace", "PERSON"} <= set(tree["strings"])


def test_a_torch_checkpoint_is_named_and_not_opened(tmp_path, capsys):
    torch.save({"weight": torch.ones(2)}, tmp_path / "model.pt")
    assert main(["convert", str(tmp_path / "model.pt"), str(tmp_path / "model.tpk")]) == 1
    assert "torch.save pickle" in capsys.readouterr().err


def test_tensors_go_to_old_readers_as_arrays():
    weight = torch.arange(6.0, requires_grad=True).reshape(2, 3).T
    document = treepack.msgpack.dumps({"weight": weight})
    assert_same(srsly.msgpack_loads(document), {"weight": weight.detach().numpy()})
    with pytest.raises(treepack.PackError, match=r'tree\["half"\].*bfloat16'):
        treepack.msgpack.dumps({"weight": weight, "half": weight.bfloat16()})
