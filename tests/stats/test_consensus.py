import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from resvae._inference.rank_aggregation import Aggregator


@given(arrays(np.float32, (3, 12), elements=st.floats(-1e6, 1e6, width=32)))
def test_ranks_follow_the_median_weight_and_mirror_each_other(weights):
    found = Aggregator(*weights.shape, "median").aggregate_weights(weights)
    np.testing.assert_array_equal(found.weight, np.median(weights, axis=0))
    assert sorted(found.rank[0]) == list(range(1, 13))
    assert (np.diff(found.weight[np.argsort(found.rank[0])]) <= 0).all()
    assert (found.rank.sum(axis=0) == 13).all()
