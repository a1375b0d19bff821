"""Tokenize and mask sentences for BERT in DataLoader workers, and pad them in the trainer.

Needs torch and transformers, and downloads BERT's tokenizer. The text is the language reference
that ships with Python.
"""

import re
import time
from pydoc_data.topics import topics

import numpy as np
from torch.utils.data import DataLoader, Dataset
from transformers import AutoTokenizer

import treepack
import treepack.torch


class MaskedSentences(Dataset):
    """Each sample is three arrays, whose lengths differ from each other and between samples."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        sentences = re.split(r"(?<=[.?!])\s+", " ".join(topics.values()))
        # One copy for all the workers.
        self.sentences = treepack.share([text for text in sentences if text.strip()])

    def __len__(self):
        return len(self.sentences)

    def __getitem__(self, index):
        encoding = self.tokenizer(self.sentences[index], truncation=True, max_length=128)
        tokens = np.array(encoding["input_ids"])
        words = np.arange(1, len(tokens) - 1)
        count = max(1, len(words) * 15 // 100)
        positions = np.sort(np.random.default_rng(index).choice(words, count, replace=False))
        labels = tokens[positions]
        tokens[positions] = self.tokenizer.mask_token_id
        return {"tokens": tokens, "positions": positions, "labels": labels}


def main():
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    loader = DataLoader(
        MaskedSentences(tokenizer),
        batch_size=32,
        shuffle=True,
        num_workers=2,
        collate_fn=treepack.torch.collate(ragged=True),
    )
    start, tokens, masked = time.perf_counter(), 0, 0
    for batch in loader:
        input_ids, attention_mask = batch["tokens"].to_padded(tokenizer.pad_token_id)
        positions, is_label = batch["positions"].to_padded()
        # A model would take these. Here, check that each position is a masked token's.
        assert (input_ids.gather(1, positions)[is_label] == tokenizer.mask_token_id).all()
        tokens += int(attention_mask.sum())
        masked += len(batch["labels"].values)
    seconds = time.perf_counter() - start
    print(f"{len(loader)} batches, {tokens:,} tokens, {masked:,} masked, in {seconds:.1f} s")


if __name__ == "__main__":
    main()
