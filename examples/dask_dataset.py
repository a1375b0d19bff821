"""Tokenize text into one dataset on a Dask cluster, lose a worker on the way, and train from it.

Needs the dask and torch extras, and Hugging Face's tokenizers. It starts two workers on this
machine; on a real cluster, give `Client` the scheduler's address and a folder that all can reach.
The text is the language reference that ships with Python.
"""

import os
import signal
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from distributed import Client, LocalCluster
from tokenizers import Tokenizer

import treepack

PARTS = 8


def tokenize(part, paragraphs, tokenizer, folder):
    """One task, and one writer. Its name comes from the task, so a retry replaces its own part."""
    name = f"part-{part}"
    with treepack.Writer(folder, name, parts=PARTS, overwrite=True, shard_bytes=16 << 10) as writer:
        for number, (is_code, text) in enumerate(paragraphs):
            ids = np.array(tokenizer.encode(text).ids, np.int32)
            writer.append({"input_ids": ids, "is_code": is_code})
            if part == 3 and number == len(paragraphs) // 2:
                die_once(folder)
    return len(paragraphs)


def die_once(folder):
    """As the kernel would end a worker that is out of memory."""
    if not (note := Path(folder, "killed.txt")).exists():
        note.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def train(data, vocabulary):
    """Tell code from prose by a bag of tokens, which needs no padding."""
    import torch

    torch.manual_seed(0)
    model = torch.nn.EmbeddingBag(vocabulary, 2)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    loader = torch.utils.data.DataLoader(range(len(data)), 64, shuffle=True, collate_fn=data.take)
    for epoch in range(3):
        total = 0.0
        for batch in loader:
            rows, labels = batch["input_ids"], torch.from_numpy(batch["is_code"]).long()
            scores = model(torch.from_numpy(rows.values), torch.tensor(rows.offsets[:-1]))
            loss = torch.nn.functional.cross_entropy(scores, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.3f}")


def main(folder):
    texts = [it for topic in topics.values() for it in topic.split("\n\n") if it.strip()]
    paragraphs = [(text.startswith("   "), text.strip()) for text in texts]
    tokenizer = Tokenizer.from_pretrained("google-bert/bert-base-uncased")
    with (
        LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        parts = [paragraphs[part::PARTS] for part in range(PARTS)]
        tasks = client.map(tokenize, range(PARTS), parts, tokenizer=tokenizer, folder=folder)
        sent = sum(client.gather(tasks))
    data = treepack.Dataset(folder)
    data.verify()
    print(f"{len(data):,} of {sent:,} paragraphs are in {len(data.shards)} shards")
    train(data, tokenizer.get_vocab_size())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else scratch)
