import numpy as np
import pandas as pd
import pytest
from helpers import everything, oracle, run, sets, small, truth
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

import resvae as rv
from resvae._stats import rra
from resvae._stats.maic import _Curve

LISTS = [list("abcd"), list("bade"), list("bfa")]
list_strategy = st.lists(st.lists(st.integers(0, 15), min_size=1, unique=True), min_size=1, max_size=5)


def compute_scores(lists, column="score", **options):
    return rv.tl.aggregate_ranks(lists, **options).set_index("item")[column]


@pytest.mark.parametrize("index", range(11))
def test_agrees_with_robust_rank_aggreg(index):
    case = oracle("rra")["cases"][index]
    for method, expected in case["results"].items():
        options = {"n_items": case["N"], "full": case["full"], "top_cutoff": case["top_cutoff"], "exact": case["exact"]}
        found = compute_scores(case["lists"], method=method.lower(), **options)
        np.testing.assert_allclose(found[case["items"]], expected["scores"], rtol=1e-9)
        np.testing.assert_allclose(found, found[expected["order"]], rtol=1e-9)


@pytest.mark.parametrize("index", range(10))
def test_scores_stay_accurate_where_r_fails(index):
    vector = oracle("rra")["vectors"][index]
    ranks, expected = np.sort([[r for r in vector["r"] if r is not None]]), vector["high_precision"]
    smallest, n = rra.compute_log_beta_scores(ranks).min(axis=1), ranks.size
    assert (smallest[0] + np.log(n)) / np.log(10) == pytest.approx(expected["log10_rho"])
    np.testing.assert_allclose(rra.compute_stuart_scores(ranks), expected["stuart"], rtol=1e-10)
    np.testing.assert_allclose(
        rra.compute_exact_pvalues(smallest, n), expected["rho_exact"] or n * np.exp(smallest), rtol=1e-9
    )


@pytest.mark.filterwarnings("ignore:All lists")
@pytest.mark.parametrize("index", range(6))
def test_agrees_with_pymaic(index):
    case = oracle("maic")["cases"][index]
    lists, expected = pd.DataFrame(case["lists"]).set_index("name").to_dict(), case["pymaic"]
    found = rv.tl.aggregate_ranks(lists["items"], method="maic", ranked=lists["ranked"], categories=lists["category"])
    tolerance = 1e-3 if any(lists["ranked"].values()) else 1e-12
    assert dict(zip(found["item"], found["score"], strict=True)) == pytest.approx(expected["scores"], abs=tolerance)
    assert found.attrs["list_weights"] == pytest.approx(expected["list_weights"], abs=tolerance)
    assert found["item"][0] == expected["order"][0]


@given(st.integers(0, 1000), st.integers(5, 300))
def test_the_maic_curve_fits_as_well_as_scipy(seed, length):
    position = np.arange(1, length + 1)
    scores = 5 + 20 * np.exp(-5 * position / length) * np.random.default_rng(seed).random(length)
    y, sigma = np.sqrt(np.cumsum(scores) / position), position[::-1] / length

    def compute_residuals(p):
        return (p[0] * np.exp(-p[1] * position) - p[2] * position + p[3] - y) / sigma

    solved = optimize.least_squares(compute_residuals, [3, 0.01, 1e-4, y[-1]], bounds=([0, 0, 1e-8, 0], np.inf))
    assert np.sum(((_Curve(length).fit(y) - y) / sigma) ** 2) <= 2 * solved.cost * 1.02 + 1e-6


def test_known_rho():
    found = rv.tl.aggregate_ranks([["a", "b"], ["a", "c"]], n_items=10)
    assert found.columns.tolist() == ["item", "rank", "score", "rra_score", "n_lists"]
    np.testing.assert_allclose(found["score"], [2 * 0.1**2, 2 * (1 - 0.8**2), 2 * (1 - 0.8**2)])
    assert found["item"].tolist() == ["a", "b", "c"]


def test_a_weight_is_a_number_of_copies():
    ranks = np.random.default_rng(0).random((50, 3))
    weighted = rra.compute_log_beta_scores(ranks, np.array([2.0, 1, 3])).min(axis=1)
    np.testing.assert_allclose(weighted, rra.compute_log_beta_scores(ranks[:, [0, 0, 1, 2, 2, 2]]).min(axis=1))
    lists = {"one": list("abcd"), "two": list("dcba")}
    assert compute_scores(lists, weights={"one": 1, "two": 9}).index.tolist() == lists["two"]


def test_unranked_items_share_the_last_rank():
    assert compute_scores([{"a", "b"}], n_items=10).tolist() == pytest.approx([0.2, 0.2])
    assert compute_scores([["a", "b"]], n_items=10, ranked=False).tolist() == pytest.approx([0.2, 0.2])


def test_truncation_keeps_the_number_of_candidates():
    assert compute_scores([list("abcd")], top=2).tolist() == pytest.approx([0.25, 0.5])


@given(list_strategy)
def test_the_order_of_lists_and_equal_weights_do_not_matter(lists):
    plain = compute_scores(lists, "rra_score")
    np.testing.assert_allclose(compute_scores(lists[::-1], "rra_score", weights=3)[plain.index], plain, atol=1e-12)
    assert set(plain.index) == set().union(*lists)


@given(list_strategy)
def test_the_exact_p_value_lies_within_its_bounds(lists):
    found = rv.tl.aggregate_ranks(lists, exact=True)
    rho = 10 ** -found["rra_score"]
    assert found["score"].between(rho / len(lists) - 1e-12, rho + 1e-12).all()


@pytest.mark.filterwarnings("ignore:All lists")
@given(list_strategy)
def test_maic_scores_every_item_of_any_lists(lists):
    found = compute_scores(lists, method="maic")
    assert (found > 0).all()
    assert (np.diff(found) < 1e-9).all()


@pytest.mark.parametrize(
    ("lists", "options", "message"),
    [
        ([], {}, "no lists"),
        (["a", "b"], {}, "lists of items"),
        ([["a"], []], {}, "is empty"),
        ([["a", "a"]], {}, "repeats 'a'"),
        (LISTS, {"n_items": 3}, "below the length"),
        (LISTS, {"weights": [1, 2]}, "2 values for 3 lists"),
        (LISTS, {"weights": [1, -1, 1]}, "positive"),
        (LISTS, {"weights": 1, "exact": True}, "only one"),
        (LISTS, {"method": "maic", "weights": 1}, "does not take 'weights'"),
        (LISTS, {"top_cutoff": 0.1}, "top_cutoff must"),
        (LISTS, {"method": "RRA"}, "Did you mean 'rra'"),
    ],
)
def test_bad_input(lists, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rv.tl.aggregate_ranks(lists, **options)


def test_degenerate_maic_warns():
    with pytest.warns(UserWarning, match="top="):
        rv.tl.aggregate_ranks([list("abc"), list("bac")], method="maic")
    with pytest.warns(UserWarning, match="one category"):
        rv.tl.aggregate_ranks(LISTS, method="maic", categories=["a b", " A  b", "A-B"])


def get_member_lists(adata, group):
    weights = rv.get.weights(adata).sel(group=group).to_pandas().loc[:, adata.X.getnnz(axis=0) > 0]
    return [own.sort_values(ascending=False).index for _, own in weights.iterrows()]


def test_the_ensemble_scores_as_the_tool_does(fitted):
    stored = everything(fitted, group="type0").set_index("feature")["rra_score"]
    found = compute_scores(get_member_lists(fitted, "type0"), "rra_score")[:100]
    np.testing.assert_allclose(found, stored[found.index], atol=1e-4)


def test_maic_in_the_ensemble():
    adata = run(small(), aggregation="maic", config=None)
    lists = get_member_lists(adata, "type0")
    expected = compute_scores(lists, method="maic", top=len(lists[0]) // 2)
    found = everything(adata, group="type0")["feature"]
    np.testing.assert_allclose(expected[found[: len(expected)]], expected)
    assert everything(adata, group="type0", direction="down")["weight"][:10].max() < 0
    for label, markers in truth(adata).items():
        assert len(sets(adata)[label] & markers) >= 8
