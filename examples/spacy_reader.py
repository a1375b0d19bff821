"""Parse text in several processes, and follow the tokens' heads and children in the main one.

Usage: spacy_reader.py [PIPELINE], by default en_core_web_sm. The text is the language reference
that ships with Python.
"""

import collections
import multiprocessing
import sys
from pydoc_data.topics import topics

import spacy

import treepack

READERS = 2


def read(pipeline, paragraphs, channel):
    with channel.producer():
        for doc in spacy.load(pipeline).pipe(paragraphs):
            # Pickle refuses tokens and spans. Here they take their Doc along, once.
            verbs = [token for token in doc if token.pos_ == "VERB"]
            channel.put({"verbs": verbs, "entities": doc.ents})


def main(pipeline="en_core_web_sm"):
    blocks = "\n\n".join(topics.values()).split("\n\n")
    paragraphs = [" ".join(block.split()) for block in blocks if block[:1].isalpha()][:400]
    actions, entities = collections.Counter(), 0
    with treepack.Channel(producers=READERS) as channel:
        readers = [
            multiprocessing.Process(target=read, args=(pipeline, paragraphs[n::READERS], channel))
            for n in range(READERS)
        ]
        for reader in readers:
            reader.start()
        for found in channel:
            entities += len(found["entities"])
            for verb in found["verbs"]:
                objects = [child for child in verb.children if child.dep_ == "dobj"]
                actions.update(f"{verb.lemma_} {child.lemma_}" for child in objects)
        for reader in readers:
            reader.join()
    print(f"{len(paragraphs)} paragraphs, {entities} entities. The commonest actions:")
    for action, count in actions.most_common(5):
        print(f"{count:>5}  {action}")


if __name__ == "__main__":
    main(*sys.argv[1:])
