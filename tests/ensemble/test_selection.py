"""The selection rule, and its agreement with rejection reasons, votes and its description."""

import numpy as np
import pytest
from helpers import everything, run, sets, small
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import resvae as rv
from resvae._inference.selection import compute_evidence_thresholds
from resvae._stats.order_statistics import compute_median, compute_order_statistics
from resvae._stats.p_values import compute_log10_pvalues
from resvae._storage.results import read_result
from resvae.get._columns import describe_selection_rule


@pytest.fixture(scope="module")
def marginal():
    """Markers of which many are near the thresholds."""
    return run(small(label_sizes=(150, 80, 25), n_genes=500, n_markers=40, fold=2), n_members=10)


@settings(max_examples=15)
@given(
    st.sampled_from(["auto", "binned", None, 15]),
    st.sampled_from([None, 0.01, 0.2]),
    st.sampled_from([None, 0, 0.3, 1]),
    st.sampled_from([None, 0.4]),
)
def test_selection_reasons_and_votes_follow_the_criteria(marginal, cutoff, fdr, min_log2fc, min_pct):
    adata = marginal.copy()
    rv.tl.select(adata, cutoff=cutoff, fdr=fdr, min_log2fc=min_log2fc, min_pct=min_pct)
    table = everything(adata, direction="both")
    sign = np.where(table["direction"] == "up", 1, -1)
    min_decoded = min(0.4 / np.log(2), np.inf if min_log2fc is None else min_log2fc) * (cutoff == "auto")
    fails = {
        "not detected": table["pct_in"] + table["pct_out"] == 0,
        "not significant": (table["pval_adj"] > (fdr or 1)) | ((sign * table["stat"] <= 0) & bool(fdr)),
        "small fold change": sign * table["log2fc_decoded"] < min_decoded,
        "below min_log2fc": sign * table["log2fc"] < (min_log2fc or -np.inf),
        "below min_pct": table["pct_in"].where(sign > 0, table["pct_out"]) < np.float32(min_pct or 0),
    }
    if cutoff != "binned":
        fails["below rank cutoff"] = table["rank"] > (cutoff if cutoff == 15 else np.inf)
        np.testing.assert_array_equal(table["selected"], ~np.any(list(fails.values()), axis=0))
    assert table["rejection_reason"].isna().equals(table["selected"])
    for reason, is_failed in fails.items():
        assert is_failed[table["rejection_reason"] == reason].all()
    if cutoff in ("auto", None):
        assert (table["confidence"][table["selected"]] > 0).all()
        assert (table["confidence"][~table["selected"]] <= 0.5).all()


def test_the_other_direction_is_the_reason_in_a_table_of_one_direction(marginal):
    table = everything(marginal)
    assert set(table["rejection_reason"][table["weight"] < 0]) == {"opposite direction"}


def test_members_select_nearly_nothing_for_a_label_without_a_set():
    adata = run(small(label_sizes=(200, 200, 20), n_genes=3000, n_markers=0, mean_count=0.1), n_members=10)
    assert not any(sets(adata).values())
    assert read_result(adata, "resvae").selection.member_cutoffs.mean() < 1


@given(st.integers(0, 1000), st.integers(1, 25), st.sampled_from([0, 0.2, 0.5]))
def test_a_significant_feature_passes_in_some_member(seed, member_count, holdout):
    rng = np.random.default_rng(seed)
    values = rng.standard_t(2, (member_count, 50)).astype(np.float32)
    excess = np.zeros((2, 50), np.float32)
    thresholds = compute_evidence_thresholds(values, compute_median(values), excess, holdout)
    assert (values.max(axis=0) >= thresholds[0]).all()
    assert (-values.min(axis=0) >= thresholds[1]).all()


@pytest.mark.parametrize(
    "options", [{"min_log2fc": -1}, {"min_log2fc": np.nan}, {"min_pct": 25}, {"min_pct": True}, {"fdr": 0}]
)
def test_invalid_criteria_are_named(marginal, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        rv.tl.select(marginal, **options)


def test_two_factors_are_in_the_description_and_the_reason():
    adata = rv.datasets.donor_study(3, type_sizes=(80, 80), n_genes=300, n_planted=10)
    run(adata, ["cell_type", "condition"], sample_key=None)
    rv.tl.select(adata, min_pct=0.1)
    assert describe_selection_rule(read_result(adata, "resvae"), "condition") == [
        "has an adjusted p-value of at most 0.05",
        "has a decoded fold change of at least 1.49",
        "reaches that fold change in at least 75% of the levels of cell_type",
        "is detected in at least 10% of the cells on the side that has more of it",
    ]
    reasons = everything(adata, group="stim").set_index("feature")["rejection_reason"]
    in_one_type = reasons[adata.var_names[adata.var["responds_in"] == "type0"]]
    assert in_one_type.notna().all()
    assert in_one_type.mode().tolist() == ["not consistent across levels"]


@given(st.integers(0, 1000), st.integers(1, 40), st.sampled_from([np.float32, np.int32]))
def test_the_sorting_network_matches_numpy(seed, row_count, dtype):
    values = np.random.default_rng(seed).normal(0, 20, (row_count, 300)).astype(dtype)
    np.testing.assert_array_equal(compute_order_statistics(values, range(row_count)), np.sort(values, axis=0))


@given(st.integers(0, 1000))
def test_pvalues_are_adjusted_by_direction_with_all_tests(seed):
    rng = np.random.default_rng(seed)
    z, is_tested = rng.normal(0, 3, 60), rng.random(60) < 0.8
    raw, adjusted = (10 ** values.astype(float) for values in compute_log10_pvalues(z, is_tested))
    np.testing.assert_allclose(raw, 2 * stats.norm.sf(np.abs(z)), rtol=1e-4)
    assert (adjusted[~is_tested] == 1).all()
    for is_inside in (z > 0, z < 0):
        expected = stats.false_discovery_control(np.where(is_inside, raw, 1)[is_tested])
        np.testing.assert_allclose(adjusted[is_tested & is_inside], expected[is_inside[is_tested]], rtol=1e-4)
