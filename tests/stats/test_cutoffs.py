import numpy as np
import pytest
from helpers import oracle
from hypothesis import given
from hypothesis import strategies as st

from resvae._stats import cutoffs


def test_worked_example():
    weights = np.array([-1.5, -0.9, -0.6, -0.5, -0.3, -0.2, 0.1, 0.2, 0.3, 1.4, 2.0])
    assert cutoffs.compute_binned_cutoffs(weights, 5).tolist() == [3, 1]
    assert cutoffs.compute_elbow_cutoffs(weights).tolist() == [3, 3]
    assert cutoffs.compute_median_count(np.array([16, 15, 17, 29])) == 16


def test_agrees_with_the_original_programs():
    saved = oracle("cutoffs")
    for case in saved["cases"]:
        weights = np.sort(case["weights"])
        assert cutoffs.compute_elbow_cutoffs(weights).tolist() == [case["elbow"]["n_top"], case["elbow"]["n_bottom"]]
        for binned in case["binned"]:
            assert cutoffs.compute_binned_cutoffs(weights, binned["bins"]).tolist() == [
                binned["n_top"],
                binned["n_bottom"],
            ]
    runs = np.sort(saved["ensemble"]["weights_by_run"])
    for name, rule in [("elbow", cutoffs.compute_elbow_cutoffs), ("binned", cutoffs.compute_binned_cutoffs)]:
        assert rule(runs)[0].tolist() == saved["ensemble"][name]["n_top_by_run"]
        assert cutoffs.compute_median_count(rule(runs)[0]) == saved["ensemble"][name]["n_top"]


@pytest.mark.parametrize(
    "name", ["eleven_features_5_bins", "bin_of_one_feature", "all_positive", "all_negative", "constant"]
)
def test_edge_cases_agree_and_an_empty_side_keeps_none(name):
    case = oracle("cutoffs")["edge_cases"][name]
    weights = np.sort(case["weights"])
    assert cutoffs.compute_binned_cutoffs(weights, 5).tolist() == [case["binned"]["n_top"], case["binned"]["n_bottom"]]
    expected = [case[f"elbow_n_{end}"] for end in ("top", "bottom")]
    assert cutoffs.compute_elbow_cutoffs(weights).tolist() == [
        count if isinstance(count, int) else 0 for count in expected
    ]


@given(st.integers(0, 1000), st.integers(3, 300), st.sampled_from([0.25, 8.0]))
def test_counts_are_in_range_and_ignore_scale(seed, n, scale):
    weights = np.sort(np.random.default_rng(seed).standard_t(3, n))
    for rule in (cutoffs.compute_binned_cutoffs, cutoffs.compute_elbow_cutoffs):
        assert np.array_equal(rule(weights), rule(weights * scale))
        assert ((rule(weights) >= 0) & (rule(weights) <= n)).all()
