import gc

import pytest

from mgekit.runtime.garbage_collection import defer_collections


@pytest.fixture(autouse=True)
def restore_threshold():
    threshold = gc.get_threshold()
    yield
    gc.set_threshold(*threshold)


@pytest.mark.parametrize("threshold", [0, 700, 10**6])
def test_threshold_is_restored_after_an_error(threshold):
    gc.set_threshold(threshold, 11)
    with pytest.raises(KeyError), defer_collections():
        assert gc.get_threshold()[0] != 700
        raise KeyError
    assert gc.get_threshold()[:2] == (threshold, 11)


def test_overlapping_blocks_restore_the_threshold():
    gc.set_threshold(700)
    first, second = defer_collections(), defer_collections()
    for block in (first, second):
        block.__enter__()
    for block in (first, second):
        block.__exit__(None, None, None)
    assert gc.get_threshold()[0] == 700


def test_threshold_set_inside_the_block_is_kept():
    with defer_collections():
        gc.set_threshold(123)
    assert gc.get_threshold()[0] == 123
