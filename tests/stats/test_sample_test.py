"""The sample test against statsmodels, limma's equations and PyDESeq2.

Run this file as a script to write PyDESeq2's reference output again.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

import resvae as rv
from resvae._data.replicates import MIN_REPLICATE_CELLS
from resvae._inference.sample_profiles import SampleProfiles, build_pooling
from resvae._inference.sample_test import compare_samples, fit_weighted_regression
from resvae._stats.moderation import moderate_variances

DIRECTORY = Path(__file__).parent
DESIGNS = {"paired": "~donor + condition", "unpaired": "~condition"}


def compare_logs(logs, samples, scores, covariates):
    """Test profiles without sampling variance. Each argument has a leading axis for the group and the reference."""
    sides = [
        SampleProfiles(indices, np.full(len(x), 100), np.exp(values), 0 * values, np.ones(len(x)), x, z)
        for values, indices, x, z in zip(logs, samples, scores, covariates, strict=True)
    ]
    return compare_samples(*sides, lambda _: (np.zeros(logs.shape[-1]), 0))


@given(st.integers(0, 1000), st.booleans(), st.booleans(), st.integers(0, 2))
def test_unmoderated_test_matches_statsmodels(seed, paired, is_trend, covariate_count):
    rng = np.random.default_rng(seed)
    logs, covariates = rng.normal(-5, 0.3, (2, 6, 4)), rng.normal(size=(2, 6, covariate_count))
    scores = np.array([[1.0], [0.0]]) + is_trend * rng.uniform(0, 0.5, (2, 6))
    samples = np.arange(12).reshape(2, 6) % (6 if paired else 12)
    actual = compare_logs(logs, samples, scores, covariates)
    intercepts = np.eye(6)[samples.ravel()] if paired else np.ones(12)
    design = np.column_stack([scores.ravel(), intercepts, np.vstack(covariates)])
    assert actual.paired == paired
    for feature, values in enumerate(np.vstack(logs).T):
        expected = sm.OLS(values, design).fit()
        assert actual.log2fc[feature] * np.log(2) == pytest.approx(expected.params[0], abs=1e-4)
        assert actual.log2fc_se[feature] * np.log(2) == pytest.approx(expected.bse[0], rel=1e-3)
        assert actual.degrees_of_freedom[feature] == expected.df_resid


@given(st.integers(0, 1000), st.integers(1, 4))
def test_weighted_regression_matches_statsmodels(seed, column_count):
    rng = np.random.default_rng(seed)
    design, values, precision = rng.normal(size=(9, column_count)), rng.normal(size=(9, 3)), rng.uniform(1, 50, (9, 3))
    estimate, influence, squares = fit_weighted_regression(design, values, precision)
    for feature in range(3):
        expected = sm.WLS(values[:, feature], design, precision[:, feature]).fit()
        assert estimate[feature] == pytest.approx(expected.params[0])
        assert squares[feature] == pytest.approx(expected.ssr)
        assert np.sum(influence**2 / precision, axis=0)[feature] == pytest.approx(expected.normalized_cov_params[0, 0])


def test_moderated_t_matches_the_equations_of_limma():
    """Smyth (2004), sections 3 and 6.2. Under 400 features the prior has no trend."""
    rng, df = np.random.default_rng(0), 6
    logs = -5 + rng.normal(size=(2, 4, 350)) * np.sqrt(0.1 * 5 / rng.chisquare(5, 350))
    actual = compare_logs(logs, np.arange(8).reshape(2, 4), np.outer([1.0, 0], np.ones(4)), np.zeros((2, 4, 0)))
    variance = logs.var(axis=1, ddof=1).mean(axis=0)
    e = np.log(variance) - special.digamma(df / 2) + np.log(df / 2)
    excess = e.var(ddof=1) - special.polygamma(1, df / 2)
    prior_df = 2 * optimize.brentq(lambda half: special.polygamma(1, half) - excess, 0.1, 100)
    prior = np.exp(e.mean() + special.digamma(prior_df / 2) - np.log(prior_df / 2))
    posterior = (prior_df * prior + df * variance) / (prior_df + df)
    expected = (logs[0] - logs[1]).mean(axis=0) / np.sqrt(posterior / 2)
    np.testing.assert_allclose(actual.estimate / actual.error, expected, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(actual.degrees_of_freedom, df + prior_df, rtol=1e-3)


def test_moderation_recovers_a_prior_that_follows_the_mean():
    rng = np.random.default_rng(0)
    covariate = rng.random(20_000)
    prior = 0.2 * np.exp(covariate)
    observed = prior * 8 / rng.chisquare(8, len(prior)) * rng.chisquare(4, len(prior)) / 4
    moderated, prior_df = moderate_variances(observed, 4, covariate, covariate >= 0)
    assert np.median(prior_df) == pytest.approx(8, rel=0.15)
    assert np.median(np.abs(moderated / ((8 * prior + 4 * observed) / 12) - 1)) < 0.05


@given(st.lists(st.integers(1, 30), max_size=12))
def test_each_replicate_is_large_or_the_only_one(cell_counts):
    cell_counts = np.array(cell_counts, float)
    pooling = build_pooling(cell_counts).toarray()
    is_member = pooling > 0
    np.testing.assert_allclose(pooling.sum(axis=1), 1)
    assert (is_member.sum(axis=0) <= 1).all()
    assert np.allclose(pooling[:, cell_counts >= MIN_REPLICATE_CELLS].sum(axis=0), 1)
    if (is_member @ cell_counts < MIN_REPLICATE_CELLS).any():
        assert len(pooling) == 1
        assert pooling.max() < 0.61


def simulate_two_way_response(design):
    """Return a study with threefold induced genes, in which binomial thinning represses 60 others threefold."""
    adata = rv.datasets.donor_study(6, paired=design == "paired", type_sizes=[80], n_genes=600, fold=3)
    counts, is_stimulated = adata.X.toarray().astype(int), adata.obs["condition"] == "stim"
    block = np.ix_(is_stimulated, np.flatnonzero(adata.var["responds_in"].isna())[:60])
    counts[block] = np.random.default_rng(0).binomial(counts[block], 1 / 3)
    adata.X = counts
    return adata


@pytest.mark.parametrize("design", DESIGNS)
def test_results_agree_with_pydeseq2(design):
    expected, adata = pd.read_csv(DIRECTORY / f"pydeseq2_{design}.csv", index_col=0), simulate_two_way_response(design)
    rv.tl.ensemble(adata, "condition", reference="ctrl", config=rv.Config.linear(), n_members=4)
    actual = rv.get.features(adata, selected=False).set_index("feature").loc[expected.index]
    assert actual["stat"].corr(expected["stat"]) > 0.95
    assert (actual["log2fc"] - expected["log2FoldChange"]).abs().median() < 0.08
    assert (actual["log2fc_se"] / expected["lfcSE"]).median() == pytest.approx(1, abs=0.2)
    for direction, sign in (("up", 1), ("down", -1)):
        selected = rv.get.features(adata, direction=direction)["feature"]
        significant = expected[(expected["padj"] < 0.05) & (sign * expected["log2FoldChange"] > 0)]
        assert significant.index[significant["log2FoldChange"].abs() >= 1].isin(selected).mean() >= 0.9
        assert selected.isin(significant.index).mean() >= 0.95


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize("donor_count", [3, 8])
def test_null_pvalues_are_uniform(paired, donor_count):
    adata = rv.datasets.donor_study(donor_count, paired=paired, type_sizes=[60], n_genes=3000, n_planted=0)
    rv.tl.ensemble(adata, "condition", reference="ctrl", config=rv.Config.linear(), n_members=2)
    pvalues = rv.get.features(adata, selected=False)["pval"]
    assert 0.03 < (pvalues < 0.05).mean() < 0.065
    assert (pvalues < 0.001).sum() <= stats.poisson.ppf(0.99, 3)


def write_pydeseq2_output(design):
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    sums = sc.get.aggregate(simulate_two_way_response(design), ["donor", "condition"], "sum")
    counts = pd.DataFrame(sums.layers["sum"], sums.obs_names, sums.var_names).astype(int)
    fitted = DeseqDataSet(counts=counts, metadata=sums.obs, design=DESIGNS[design], quiet=True, n_cpus=1)
    fitted.deseq2()
    test = DeseqStats(fitted, contrast=["condition", "stim", "ctrl"], quiet=True, n_cpus=1)
    test.summary()
    table = test.results_df[["log2FoldChange", "lfcSE", "stat", "padj"]]
    table.to_csv(DIRECTORY / f"pydeseq2_{design}.csv", float_format="%.3g")


if __name__ == "__main__":
    for name in DESIGNS:
        write_pydeseq2_output(name)
