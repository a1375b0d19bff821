"""The examples for torch, spaCy and Dask, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, *arguments):
    return subprocess.check_output([sys.executable, EXAMPLES / name, *arguments], text=True)


def numbers(text):
    return [int(digits) for digits in re.findall(r"\d+", text.replace(",", ""))]


def test_bert_loader():
    batches, tokens, masked, *_ = numbers(run("bert_loader.py"))
    assert batches > 50
    assert 0.1 < masked / tokens < 0.16


def test_spacy_reader(en_core_web_sm):
    paragraphs, entities, commonest, *_ = numbers(run("spacy_reader.py", en_core_web_sm))
    assert paragraphs == 400
    assert entities > 20
    assert commonest > 1


def test_dask_job():
    arrived, sent = numbers(run("dask_job.py").splitlines()[-1])
    assert arrived == sent > 1000
