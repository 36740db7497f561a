"""The stages of program discovery, each against a known answer."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats
from simulate_programs import draw_active_cells, simulate_programs

import resvae as rv
from resvae._data.factors import encode_one_hot
from resvae._ensemble import program_members
from resvae._inference.programs.activity import center_on_inactive_cells
from resvae._inference.programs.features import ActivityContrast, compute_feature_statistics
from resvae._inference.programs.matching import match_programs, normalize_rows
from resvae._inference.programs.residuals import CountModel, LibraryResiduals
from resvae._inference.programs.start import find_principal_axes, select_covarying_features
from resvae.model._programs import ProgramModule


def build_residuals(counts, rows):
    counts = sparse.csr_array(counts, dtype=np.float32)
    model = CountModel.fit(counts, np.arange(counts.shape[1]), rows, rows.max() + 1)
    return LibraryResiduals(model, counts, rows, encode_one_hot(rows, rows.max() + 1))


@pytest.fixture(scope="module")
def null_library():
    return build_residuals(simulate_programs().X, np.arange(600) % 3)


def test_null_residuals_are_standard(null_library):
    residuals = null_library.to_dense(np.arange(240))
    assert np.median(null_library.model.inverse_dispersion) == pytest.approx(10, rel=0.25)
    assert residuals.std() == pytest.approx(1, abs=0.05)
    np.testing.assert_allclose(null_library.compute_sums_of_squares(), np.square(residuals).sum(axis=0), rtol=1e-3)


def test_feature_is_not_evidence_for_itself(null_library):
    weights = np.float32(np.arange(240)[:, None] // 5 == np.arange(48))
    usage = null_library.to_dense(np.arange(240)) @ weights
    contrast = ActivityContrast.from_usage(null_library, usage, np.ones(600, bool))
    log10_pval = compute_feature_statistics(null_library, contrast, usage, weights).log10_pval
    assert np.mean(log10_pval[weights.T > 0] < np.log10(0.05)) < 0.08


def test_selects_weakly_expressed_genes_of_a_rare_program():
    rng = np.random.default_rng(0)
    means = np.tile(np.geomspace(2, 0.03, 6000), (1000, 1))
    means[:50, -60:] *= 12
    selected = select_covarying_features(build_residuals(rng.poisson(means), np.zeros(1000, int)), rng)
    assert len(selected) == 3000
    assert np.isin(np.arange(5940, 6000), selected).mean() > 0.9


@pytest.mark.parametrize("size", [20, 400])
def test_principal_axes_match_lapack(size):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(200, size)) * np.r_[6, 5, 4, np.ones(size - 3)]).astype(np.float32)
    eigenvalues, axes = find_principal_axes(lambda block: values.T @ (values @ block), size, 3, rng)
    _, singular_values, expected_axes = np.linalg.svd(values, full_matrices=False)
    np.testing.assert_allclose(eigenvalues, singular_values[:3] ** 2, rtol=1e-3)
    np.testing.assert_allclose(np.abs(expected_axes[:3] @ axes), np.eye(3), atol=0.02)


@given(st.lists(st.integers(0, 5), min_size=2, max_size=60), st.integers(0, 100))
def test_paired_members_halve_each_row(rows, seed):
    rows = np.array(rows)
    is_training = program_members.split_cells(rows, 3, np.random.default_rng(seed))
    assert (is_training[::2] ^ is_training[1::2]).all()
    assert all((np.abs(np.bincount(rows, 2.0 * mask - 1)) <= 1).all() for mask in is_training)


@given(st.integers(0, 1000))
def test_matching_ignores_order_and_sign_and_needs_disjoint_cells(seed):
    rng, sets = np.random.default_rng(seed), np.kron(np.eye(4), np.ones(10))
    # All members have set 0. Set 1 is in members 0 and 2, whose cells overlap.
    loadings = np.array([rng.permutation(sets[[0, other]]) for other in (1, 2, 1, 3)], np.float32)
    matched = match_programs(loadings * rng.choice([-1, 1], (4, 2, 1)), 0.1, 0.5, 0)
    np.testing.assert_allclose(matched.loadings, sets[:1] / 10**0.5, atol=1e-6)
    assert matched.confidence.tolist() == [1]


def test_usage_of_inactive_cells_does_not_depend_on_their_label():
    rows = np.repeat([0, 1], 100)
    is_active = np.r_[np.arange(100) < 40, np.arange(100) < 5]
    usage = is_active - np.repeat([0.4, 0.05], 100)
    centered = center_on_inactive_cells(usage[:, None], rows, np.ones(200))[:, 0]
    np.testing.assert_allclose(centered, is_active, atol=0.05)


def test_kl_divergence_matches_numerical_integration():
    module = ProgramModule(4, 1, rv.Config(free_dims=1))
    posterior, prior = stats.norm(0.4, 0.5), stats.laplace(scale=1 / 4)
    outputs = {"mean": torch.tensor([0.4]), "log_var": torch.tensor([0.25]).log(), "rate": torch.tensor([4.0])}
    expected = -posterior.entropy() - posterior.expect(prior.logpdf, lb=-5, ub=5)
    assert module.compute_kl_divergence(outputs).item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.filterwarnings("ignore:No program")
def test_training_removes_noise_from_the_start(monkeypatch):
    train_programs, cosines = program_members.train_programs, []

    def record_cosines(data, members, is_training, starts, loading_error):
        loadings, histories = train_programs(data, members, is_training, starts, loading_error)
        units = normalize_rows(np.stack([starts, loadings]))
        cosines.append(units[..., :20].sum(axis=-1).max(axis=-1) / 20**0.5)
        return loadings, histories

    monkeypatch.setattr(program_members, "train_programs", record_cosines)
    rv.tl.find_programs(simulate_programs([draw_active_cells(0.04, 3)], gene_count=500, fold=3.5), "cell_type")
    start, trained = np.hstack(cosines).mean(axis=1)
    assert trained > start + 0.1
