"""Published files convert, and compare equal with what their own libraries read."""

from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import spacy
import srsly
import torch
from spacy.tokens import DocBin

import treepack
import treepack.msgpack
from support.compare import assert_same
from support.programs import run_function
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


@pytest.mark.parametrize("name", ["model.pt", "m" * 150, "model.safetensors"])
def test_a_torch_checkpoint(tmp_path, name):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).bfloat16()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 3).bfloat16()).sum().backward()
    optimizer.step()
    tensors = {"model": model.state_dict(), "moments": optimizer.state_dict()["state"]}
    rest = {"groups": optimizer.state_dict()["param_groups"], "step": 7}
    torch.save(tensors | rest, tmp_path / name)
    tree = converted(tmp_path / name, tmp_path)
    torch.testing.assert_close({key: tree.pop(key) for key in tensors}, tensors, rtol=0, atol=0)
    assert_same(tree, rest)


class Exploit:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_torch_checkpoint_runs_no_code(tmp_path, capsys):
    torch.save({"weight": torch.ones(2), "hook": Exploit(tmp_path / "ran")}, tmp_path / "model.pt")
    assert main(["convert", str(tmp_path / "model.pt"), str(tmp_path / "model.tpk")]) == 1
    assert "open, which torch reads only by running code" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]


def test_the_old_torch_format_is_named(tmp_path, capsys):
    torch.save([torch.ones(2)], tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    assert main(["convert", str(tmp_path / "old.pt"), str(tmp_path / "model.tpk")]) == 1
    assert "from before torch 1.6" in capsys.readouterr().err


def test_a_truncated_torch_checkpoint(tmp_path, capsys):
    torch.save({"weight": torch.ones(999)}, source := tmp_path / "model.pt")
    source.write_bytes(source.read_bytes()[:2000])
    assert main(["convert", str(source), str(tmp_path / "model.tpk")]) == 1
    assert "truncated or damaged" in capsys.readouterr().err


def test_torch_to_safetensors(tmp_path):
    weights = {"a": {"w": torch.rand(2, 3).T.bfloat16()}, "b": torch.ones(1).to(torch.float8_e5m2)}
    torch.save(weights, tmp_path / "model.pt")
    assert main(["convert", str(tmp_path / "model.pt"), str(tmp_path / "out.safetensors")]) == 0
    found = safetensors.torch.load_file(tmp_path / "out.safetensors")
    torch.testing.assert_close(found, {"a.w": weights["a"]["w"], "b": weights["b"]}, rtol=0, atol=0)


@pytest.mark.timeout(300)
def test_a_flax_checkpoint(tmp_path):
    # JAX starts threads, and other tests fork.
    run_function(convert_flax, str(tmp_path))


def convert_flax(folder):
    import flax.linen
    import jax
    import optax
    from flax.training.train_state import TrainState

    model = flax.linen.Dense(300, param_dtype=jax.numpy.bfloat16)
    weights = model.init(jax.random.key(0), np.ones((1, 8)))
    state = TrainState.create(apply_fn=model.apply, params=weights, tx=optax.adam(0.1))
    # So that the kernel is split, as one of over 1 GiB is.
    flax.serialization.MAX_CHUNK_SIZE = 1000
    content = flax.serialization.to_bytes({"state": state, "z": 1 + 2j, "loss": np.float32(0.5)})
    assert b"__msgpack_chunked_array__" in content
    (source := Path(folder, "checkpoint_0")).write_bytes(content)
    assert_same(converted(source, Path(folder)), flax.serialization.msgpack_restore(content))


def test_tensors_go_to_old_readers_as_arrays():
    weight = torch.arange(6.0, requires_grad=True).reshape(2, 3).T
    document = treepack.msgpack.dumps({"weight": weight})
    assert_same(srsly.msgpack_loads(document), {"weight": weight.detach().numpy()})
    with pytest.raises(treepack.PackError, match=r'tree\["half"\].*bfloat16'):
        treepack.msgpack.dumps({"weight": weight, "half": weight.bfloat16()})
