import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.decomposition import PCA

from resvae._stats import tree
from resvae._stats.separation import (
    GroupDifference,
    Moments,
    compute_separation,
    count_markers,
    estimate_heterogeneity,
    standardize_strata,
)
from resvae._stats.tree import CellGroup, Verdict, build_given_tree, build_learnt_tree, merge_siblings


def compute_moments(values):
    return Moments(len(values), values.mean(axis=0), values.var(axis=0))


def compare(a, b):
    return GroupDifference.from_moments(compute_moments(a), compute_moments(b))


@given(st.integers(0, 1000), st.integers(1, 59))
def test_moments_are_additive_and_separation_is_symmetric_and_scale_free(seed, size):
    values = np.random.default_rng(seed).poisson(1, (60, 40)).astype(float)
    a, b = values[:size], values[size:]
    pooled = compute_moments(a) + compute_moments(b)
    np.testing.assert_allclose([pooled.mean, pooled.variance], [values.mean(axis=0), values.var(axis=0)])
    assert compute_separation(compare(a, b)) == pytest.approx(compute_separation(compare(b / 1e4, a / 1e4)))


@given(st.integers(0, 1000), st.sampled_from([1, 5, 50, 500]))
def test_best_split_of_noise_is_near_the_separation_limit(seed, n_features):
    values = np.random.default_rng(seed).normal(100, 1, (300, n_features))
    is_upper = PCA(1, random_state=0).fit_transform(values)[:, 0] > 0
    assert 0.75 < compute_separation(compare(values[is_upper], values[~is_upper])) < 1.03


def test_standardized_strata_have_unbiased_errors_in_small_blocks():
    rng = np.random.default_rng(0)
    pairs = [
        tuple(compute_moments(rng.normal(100 + 10 * stratum, 1, (size, 5000))) for size in rng.integers(2, 6, 2))
        for stratum in range(20)
    ]
    a, b = standardize_strata(pairs)
    assert np.mean(GroupDifference.from_moments(a, b).squared_z) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("deviation", [0, 0.2, 0.4])
@pytest.mark.parametrize("sizes", [(10, 10), (8, 300)])
def test_heterogeneity_estimates_the_variance_of_log_fold_changes(deviation, sizes):
    rng = np.random.default_rng(0)
    means, effects = rng.lognormal(0, 1, 3000), rng.normal(0, deviation, 3000)
    a, b = (rng.poisson(own, (size, 3000)) for own, size in zip((means * np.exp(effects), means), sizes, strict=True))
    estimate, error, _ = estimate_heterogeneity(compare(a, b))
    assert estimate == pytest.approx(deviation**2, abs=3 * error + 0.4 * deviation**2)


@given(st.integers(0, 1000))
def test_marker_count_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    difference = compare(rng.poisson(0.3, (60, 200)), rng.poisson(0.3 * rng.lognormal(0, 0.7, 200), (60, 200)))
    is_significant = stats.false_discovery_control(stats.chi2.sf(difference.squared_z, 1)) <= 0.05
    lower, higher = np.sort([difference.a.mean, difference.b.mean], axis=0)
    assert count_markers(difference) == np.count_nonzero(is_significant & (higher >= 2 * lower))
    assert count_markers(difference, empirical_null=True) <= count_markers(difference)


def learn_tree(profiles, sizes, get_verdict):
    def compare_groups(a, b):
        return get_verdict(a.labels, b.labels), 0.0

    groups = [CellGroup((label,), size, profiles[label], {}) for label, size in enumerate(sizes)]
    star = build_given_tree([()] * len(groups))
    partition = merge_siblings(star, groups, compare_groups)
    return list(partition), list(build_learnt_tree(star.children, partition, groups, compare_groups).iterate_preorder())


@given(st.integers(0, 1000), st.integers(2, 12))
def test_tree_has_each_label_once_and_a_node_for_each_merged_type(seed, label_count):
    rng = np.random.default_rng(seed)
    types = rng.integers(4, size=label_count)
    profiles = rng.normal(size=(4, 60))[types] + rng.normal(0, 0.1, (label_count, 60))
    partition, nodes = learn_tree(
        profiles,
        rng.integers(3, 40, label_count),
        lambda a, b: Verdict.MERGED if types[a[0]] == types[b[0]] else Verdict.SUPPORTED,
    )
    assert partition == sorted(tuple(np.flatnonzero(types == own)) for own in set(types))
    assert sorted(node.labels[0] for node in nodes if not node.children) == list(range(label_count))
    assert set(partition) <= {tuple(sorted(node.labels)) for node in nodes}
    merged_count = sum(len(part) for part in partition if len(part) > 1)
    assert sum(node.outcome.verdict is Verdict.MERGED for node in nodes) == merged_count


def test_small_label_between_two_halves_does_not_block_their_merge():
    base, direction = np.random.default_rng(0).normal(size=(2, 60))
    profiles = [base - 0.1 * direction, base, base + 0.1 * direction]
    partition, _ = learn_tree(
        profiles, [100, 3, 100], lambda a, b: Verdict.TOO_FEW_CELLS if (1,) in (a, b) else Verdict.MERGED
    )
    assert partition == [(0, 2), (1,)]


def test_large_tree_keeps_the_longest_branches(monkeypatch):
    monkeypatch.setattr(tree, "_MAX_BRANCHES", 3)
    rng = np.random.default_rng(0)
    profiles = np.repeat(rng.normal(size=(3, 200)), 10, axis=0) + rng.normal(0, 0.5, (30, 200))
    _, nodes = learn_tree(profiles, [50] * 30, lambda a, b: Verdict.SUPPORTED)
    assert [sorted(node.labels) for node in nodes[1:] if node.children] == np.arange(30).reshape(3, 10).tolist()
