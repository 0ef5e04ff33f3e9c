"""minibatches."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import arrayopt as ao

from ..ways import assert_same

DATA = np.arange(14.0).reshape(7, 2)


def test_every_kind_of_data_is_cut_by_position(way):
    frame = pd.DataFrame(DATA, index=range(7, 0, -1))
    kinds = (
        DATA,
        way.arrays(DATA),
        scipy.sparse.coo_array(DATA),
        frame,
        frame[0],
        DATA.tolist(),
        None,
    )
    for plain, other, sparse, table, series, lists, none in ao.minibatches(*kinds, batch_size=3):
        assert_same([way.numpy(other), sparse.toarray(), table.to_numpy(), lists], [plain] * 4)
        assert (series.tolist(), none) == (plain[:, 0].tolist(), None)


def test_each_epoch_has_every_row_once_in_its_own_reproducible_order():
    def rows(batches):
        return [batch.tolist() for [batch] in batches]

    batches = ao.minibatches(range(7), batch_size=3, epochs=2, rng=None)
    found = rows(batches)
    assert list(map(len, found)) == [3, 3, 1] * 2
    assert len(batches) == 6
    assert sorted(np.concatenate(found[:3])) == sorted(np.concatenate(found[3:])) == list(range(7))
    assert rows(batches) == found
    first, again, other = (rows(ao.minibatches(range(99), rng=seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert first[:4] != first[4:8]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((DATA, DATA[1:]), {}, r"unequal lengths: \[7, 6\]"),
        ((DATA[:0],), {}, "no data"),
        ((None,), {}, "no data"),
        ((DATA, 32), {}, "argument 2 of minibatches, 32, has no rows"),
        ((DATA,), {"batch_size": 0}, "batch_size=0"),
        ((DATA,), {"epochs": 1.5}, "epochs=1.5"),
    ],
)
def test_bad_data(data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ao.minibatches(*data, **options)
