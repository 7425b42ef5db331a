import numpy as np
import pytest

from jaxrl.engine.packing import bucket, length_classes, micro_batches, pack
from jaxrl.engine.positions import DecoderInput, ImageLayout
from jaxrl.engine.sequences import Batch
from tests import tiny


def test_a_shared_prefix_is_held_once_and_an_equal_token_elsewhere_is_not():
    texts = [np.array(text, np.int32) for text in ([1, 2, 3, 4], [5, 2, 3], [1, 2, 6], [1, 2], [])]
    packed = pack([list(map(DecoderInput.of_text, texts))], rows=5, length=16)
    assert np.count_nonzero(packed.ids) == 4 + 3 + 1
    for text, places in zip(texts, packed.sequences[0], strict=True):
        assert packed.ids[0, places[: len(text)]].tolist() == text.tolist()
        assert packed.positions[0, places[: len(text)], 0].tolist() == list(range(len(text)))


@pytest.mark.parametrize(("shards", "size"), [(1, 1), (1, 3), (4, 1), (8, 2), (2, 100)])
def test_micro_batches_hold_every_row_once_in_one_shape(shards, size):
    parts = micro_batches(
        tiny.random_batch(prompts=11), np.arange(11), ImageLayout(), shards, size, length=24, per_doubling=4
    )
    rows = np.concatenate([part.rows.ravel() for part in parts])
    assert sorted(rows[rows >= 0]) == list(range(11))
    assert all(part.rows.shape[0] == shards and part.rows.shape[1] <= size for part in parts)
    assert len({tuple(array.shape for array in (*part.packed, *part.responses)) for part in parts}) == 1


def test_buckets_are_few_and_waste_little():
    sizes = range(128, 8193)
    assert len({bucket(size, per_doubling=4) for size in sizes}) == 25
    assert all(size <= bucket(size, per_doubling=4) <= 1.25 * size for size in sizes)


def test_a_prefix_that_sees_itself_is_shared_whole_or_not_at_all():
    texts = {(1, 2, 3, 4): 3, (1, 2, 3, 5): 3, (1, 2, 3, 6): 4, (1, 2, 7): 3}
    packed = pack(
        [[DecoderInput.of_text(np.array(text, np.int32), prefix=prefix) for text, prefix in texts.items()]], 4, 16
    )
    assert np.count_nonzero(packed.ids) == 4 + 1 + 4 + 3


def test_one_long_row_does_not_set_the_size_of_every_micro_batch():
    lengths = [100, 2000, 90, 600, 700, 120, 30, 80]
    batch = Batch([np.zeros(n, np.int32) for n in lengths], np.zeros((8, 1, 1), np.int32), np.ones((8, 1), np.int32))
    classes = [(rows.tolist(), longest) for rows, longest in length_classes(batch, lambda n: 2100 // n, 1)]
    assert classes == [([1], 2000), ([3, 4, 5], 700), ([0, 2, 6, 7], 100)]
