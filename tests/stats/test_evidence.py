import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import everything, run, small
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

import resvae as rv
from resvae._stats.linear_model import LinearModel, to_dense
from resvae._stats.multiple_testing import adjust_log10_pvalues
from resvae._stats.p_values import convert_t_to_z


@given(st.lists(st.floats(1e-200, 1), min_size=1, max_size=40))
def test_adjustment_is_benjamini_hochberg(pvals):
    np.testing.assert_allclose(
        10 ** adjust_log10_pvalues(np.log10(pvals)), stats.false_discovery_control(pvals), rtol=1e-9
    )


@given(st.floats(0.1, 8), st.integers(5, 500))
def test_z_scores_match_students_t(t, degrees):
    z = convert_t_to_z(np.array([t]), np.array([degrees]))[0]
    assert z == pytest.approx(stats.norm.isf(stats.t.sf(t, degrees)), rel=0.02)


@given(st.integers(0, 1000), st.integers(2, 5), st.integers(0, 3))
def test_the_linear_model_is_weighted_least_squares(seed, n_labels, n_covariates):
    rng = np.random.default_rng(seed)
    design = np.column_stack([np.tile(np.eye(n_labels), (6, 1)), rng.normal(size=(6 * n_labels, n_covariates))])
    weights, values = rng.uniform(1, 50, len(design)), rng.normal(size=(len(design), 1))
    model = LinearModel.from_design(sparse.csr_array(design), weights, weights, np.arange(n_labels)[:, None], n_labels)
    expected = sm.WLS(values, design, weights).fit()
    contrast = np.eye(n_labels)[:1] - np.eye(n_labels)[1:2]
    assert (to_dense(model.compute_influence(contrast)) @ values).item() == pytest.approx(
        expected.params[0] - expected.params[1]
    )
    np.testing.assert_allclose(model.predict_means(values)[:, 0], expected.fittedvalues, atol=1e-9)
    assert model.compute_leverage().sum() == pytest.approx(design.shape[1])


def test_log2fc_detection_and_rival_match_direct_computation():
    adata = run(small(n_genes=3000))
    counts, labels = adata.to_df().astype(float), adata.obs["cell_type"]
    weights = np.sqrt((counts > 0).sum(axis=1))
    means = counts.mul(weights / counts.sum(axis=1), axis=0).groupby(labels, observed=True).sum()
    means = means.div(weights.groupby(labels, observed=True).sum(), axis=0)
    shrinkage = labels.value_counts().sort_index().pipe(lambda n: n / (n + 30))
    library = means @ (1 / (1 + means.mul(shrinkage, axis=0).max() / 0.002))
    means = means.mul(np.average(library, weights=labels.value_counts().sort_index()) / library, axis=0) + 1e-6
    detected, others = (counts > 0).groupby(labels, observed=True).mean(), shrinkage.iloc[1:] / shrinkage.iloc[1:].sum()
    table = everything(adata, group="type0").set_index("feature").loc[adata.var_names[counts.any()]]
    means, detected = means[table.index], detected[table.index]
    np.testing.assert_allclose(table["log2fc"], np.log2(means.iloc[0] / (others @ means.iloc[1:])), atol=1e-4)
    np.testing.assert_allclose(table["pct_in"], detected.iloc[0], atol=1e-6)
    np.testing.assert_allclose(table["pct_out"], (counts[labels != "type0"] > 0).mean()[table.index], atol=1e-6)
    np.testing.assert_allclose(table["log2fc_rival"], np.log2(means.iloc[0] / means.iloc[1:].max()), atol=1e-4)
    is_untied = means.iloc[1] != means.iloc[2]
    assert table["rival"][is_untied].tolist() == means.iloc[1:].idxmax()[is_untied].tolist()


def test_pvalues_match_statsmodels_robust_regression():
    adata, rng = small(label_sizes=(600, 400), n_genes=2000, n_markers=0, mean_count=3), np.random.default_rng(0)
    adata.obs["batch"] = rng.random(adata.n_obs) < np.where(adata.obs["cell_type"] == "type0", 0.7, 0.3)
    table = everything(run(adata, batch_key="batch"), group="type0").set_index("feature")
    counts = adata.to_df().astype(float)
    design = pd.get_dummies(adata.obs[["cell_type", "batch"]]).astype(float)
    expected = {}
    for gene in counts.mean().nlargest(200).index[::4]:
        fit = sm.WLS(counts[gene] / counts.sum(axis=1), design, np.sqrt((counts > 0).sum(axis=1))).fit(cov_type="HC2")
        expected[gene] = fit.t_test([0, 1, -1]).pvalue.item()
    z_expected, z_actual = (stats.norm.isf(p / 2) for p in (pd.Series(expected), table["pval"][list(expected)]))
    # The cell test takes the larger of this variance and a pooled one, so it may be slightly conservative.
    assert (z_actual < z_expected + 0.06).all()
    np.testing.assert_allclose(z_actual, z_expected, rtol=0.1, atol=0.06)


@pytest.mark.parametrize("soft", [False, True])
def test_pvalues_are_calibrated_under_the_null_with_unequal_library_sizes(soft):
    adata = rv.datasets.planted_markers((400, 150, 20), n_genes=3000, n_markers=0)
    adata.obsm["soft"] = np.random.default_rng(0).dirichlet([0.5, 0.5, 0.2], adata.n_obs)
    pvals = everything(run(adata, None, memberships="soft") if soft else run(adata))["pval"]
    assert 0.02 < (pvals < 0.05).mean() < 0.06
    assert (pvals < 0.001).mean() < 0.002


def test_one_outlying_cell_is_not_significant(adata):
    counts = adata.X.toarray()
    counts[:, 0] = 0
    counts[0, 0] = 5000
    adata.X = counts
    assert everything(run(adata)).query("feature == 'gene000'")["pval"].min() > 0.01
