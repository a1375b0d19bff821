"""The manual's examples that need heavy extras."""

import pytest

from support.pages import blocks, pages, run


@pytest.mark.parametrize("page", pages(needing="extras"))
def test_examples_run(page, tmp_path):
    run(blocks(page), tmp_path)
