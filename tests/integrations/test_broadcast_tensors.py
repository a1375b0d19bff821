"""A broadcast's tensors are views, and still each subscriber's own."""

import sys

import pytest
import torch

import treepack

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def test_tensors_are_not_copied_and_writes_reach_nobody_else():
    from channel.workers import MB, private_memory

    topic = treepack.Broadcast()
    first, second = topic.subscribe(), topic.subscribe()
    sent = torch.ones(10 * MB)
    topic.put({"tensor": sent, "array": sent[:MB].numpy()})
    before = private_memory()
    tree = first.get()
    assert private_memory() - before < 20 * MB
    tree["tensor"].zero_()
    torch.as_tensor(tree["array"]).zero_()
    tree = second.get()
    assert tree["tensor"].min() == tree["array"].min() == 1
