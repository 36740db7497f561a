"""The response within levels: ambient RNA, composition shifts, weakly expressed genes and specificity."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import everything, real, run, sets, shared
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import resvae as rv
from resvae._inference.ambient import estimate_ambient_fractions

GENE_COUNT = 600
GENES = np.array([f"g{index}" for index in range(GENE_COUNT)])
EQUAL_SIZES = dict.fromkeys("MTBN", (60, 60))
OPTIONS = {"within": "type", "sample_key": "donor", "reference": "a", "n_members": 6}


def simulate_study(folds, sizes=EQUAL_SIZES, ambient_fraction=0.0, seed=0):
    """Return 5 + 5 donors. `folds` lists (genes, levels, arms, fold), and `sizes` a donor's cells by level and arm."""
    rng = np.random.default_rng(seed)
    rows = [
        (f"{arm}{donor}", arm, level)
        for level, counts in sizes.items()
        for arm, count in zip("ab", counts, strict=True)
        for donor in range(5)
        for _ in range(count)
    ]
    obs = pd.DataFrame(rows, [f"c{index}" for index in range(len(rows))], ["donor", "arm", "type"])
    base = np.where(np.arange(GENE_COUNT) < 150, 1, rng.lognormal(0.5, 1, GENE_COUNT))
    means = base * rng.lognormal(0, 0.1, (10, GENE_COUNT))[pd.factorize(obs["donor"])[0]]
    for genes, levels, arms, fold in folds:
        means[np.ix_(obs["type"].isin(list(levels)) & obs["arm"].isin(list(arms)), genes)] *= fold
    ambient = pd.DataFrame(means).groupby(obs["donor"].to_numpy()).transform("mean").to_numpy()
    counts = rng.poisson((1 - ambient_fraction) * means + ambient_fraction * ambient)
    return ad.AnnData(sparse.csr_matrix(counts, dtype=np.float32), obs, pd.DataFrame(index=GENES))


def get_table(adata, level):
    return everything(adata, within=level, direction="both").set_index("feature")


@pytest.mark.parametrize("ambient_fraction", [0.02, 0.05])
def test_ambient_rna_of_one_levels_response_is_rejected_in_the_others(ambient_fraction):
    exclusive, induced, common = range(40), range(10), range(100, 110)
    folds = [(exclusive, "TBN", "ab", 0), (exclusive, "M", "ab", 8), (induced, "M", "b", 10), (common, "MTBN", "b", 3)]
    adata = run(simulate_study(folds, ambient_fraction=ambient_fraction), "arm", **OPTIONS)
    assert get_table(adata, "M")["specific"][GENES[induced]].all()
    for level in ("T", None):
        table = get_table(adata, level)
        assert set(table["rejection_reason"][GENES[induced]]) == {"ambient RNA"}
        assert table["selected"][GENES[common]].all()


@pytest.mark.parametrize("marker_count", [10, 40])
@pytest.mark.parametrize(("sizes", "fold"), [((10, 120), 2.5), ((120, 10), 0.4)])
def test_a_response_survives_a_composition_shift(marker_count, sizes, fold):
    folds = [(range(marker_count), "M", "ab", 60), (range(10), "T", "b", fold)]
    adata = run(simulate_study(folds, {"T": (80, 80), "M": sizes}), "arm", **OPTIONS)
    assert get_table(adata, "T")["selected"][GENES[:10]].all()


def test_a_weak_response_beside_a_strong_one_is_kept_without_ambient_rna():
    folds = [(range(40), "T", "ab", 0), (range(100, 110), "M", "b", 200), (range(100, 110), "T", "b", 2)]
    adata = run(simulate_study(folds, {"T": (80, 80), "M": (80, 80)}), "arm", **OPTIONS)
    assert get_table(adata, "T")["selected"][GENES[100:110]].all()


@settings(max_examples=20)
@given(st.integers(0, 1000), st.floats(0.005, 0.08))
def test_the_ambient_fraction_is_recovered(seed, fraction):
    rng, count = np.random.default_rng(seed), 3e6
    own = rng.lognormal(0, 1, (3, 500)) * (np.arange(500) // 50 != np.arange(3)[:, None])
    own /= own.sum(axis=1, keepdims=True)
    profiles = rng.poisson(count * ((1 - fraction) * own + fraction * own.mean(axis=0))) / count
    actual = estimate_ambient_fractions(profiles, profiles.mean(axis=0), np.full(3, count))
    np.testing.assert_allclose(actual, fraction, rtol=0.4)


def test_no_ambient_fraction_is_estimated_without_exclusive_features():
    profiles = np.random.default_rng(0).lognormal(0, 0.3, (3, 500)) / 500
    assert not estimate_ambient_fractions(profiles, profiles.mean(axis=0), np.full(3, 1e6)).any()


def test_a_response_of_weakly_expressed_genes_is_selected():
    weak = range(10)
    adata = simulate_study(
        [(weak, "T", "ab", 0.3), (range(300, 600), "T", "ab", 40), (weak, "T", "b", 0.4)], {"T": (200, 200)}
    )
    table = everything(run(adata, "arm", **OPTIONS | {"within": None}), direction="down").set_index("feature")
    assert table["selected"][GENES[weak]].all()
    np.testing.assert_allclose(table["log2fc_decoded"][GENES[weak]], table["log2fc"][GENES[weak]], atol=0.25)


@pytest.fixture(scope="module")
def graded():
    """Ten genes each: M > T, T > M in the down direction, equal in all levels, and in two levels."""
    folds = [
        (range(10), "M", "b", 12),
        (range(10), "T", "b", 6),
        (range(10, 20), "M", "b", 0.2),
        (range(10, 20), "T", "b", 0.07),
        (range(20, 30), "MTBN", "b", 3),
        (range(30, 40), "BN", "b", 3),
    ]
    return run(simulate_study(folds), "arm", **OPTIONS)


def test_specific_marks_only_the_strongest_level(graded):
    table = rv.get.features(graded, by_level=True, direction="both").query("specific")
    assert not table.duplicated(["feature", "direction"]).any()
    level = table.set_index("feature")["level"]
    assert set(level[GENES[:10]]) == {"M"}
    assert set(level[GENES[10:20]]) == {"T"}
    assert not level.index.isin(GENES[20:30]).any()


def test_the_count_of_levels_matches_the_levels_sets(graded):
    table = get_table(graded, None)
    assert table["n_levels_selected"][GENES[:40]].tolist() == [2] * 20 + [4] * 10 + [2] * 10
    assert sets(graded)["b"] == set(GENES[20:30])
    assert set(table["rejection_reason"][GENES[:10]]) == {"not consistent across levels"}


def test_a_shared_feature_is_selected_in_at_least_one_level():
    sizes = dict.fromkeys("MTBNDEFG", (12, 12))
    adata = run(simulate_study([(range(20), sizes, "b", 1.6)], sizes), "arm", **OPTIONS)
    table = get_table(adata, None)
    assert (table["n_levels_selected"][table["selected"]] >= 1).all()
    rejected = table[table["rejection_reason"] == "not selected in any level"]
    assert len(rejected) > 0
    assert not rejected["n_levels_selected"].any()


def test_the_interferon_response_matches_pydeseq2():
    options = {"within": "cell_type", "sample_key": "donor", "reference": "ctrl", "n_members": 10}
    adata = run(real("kang_full.h5ad"), "condition", **options)
    table = rv.get.features(adata, by_level=True, direction="both")
    expected = pd.read_table(shared("data/ref/kang_full_pydeseq2.tsv.gz"))
    for direction, query, minimum in [("up", "log2FoldChange >= 1", 0.85), ("down", "log2FoldChange <= -1", 0.6)]:
        actual = pd.MultiIndex.from_frame(table[table["direction"] == direction][["level", "feature"]])
        assert pd.MultiIndex.from_frame(expected.query(query)[["cell_type", "gene"]]).isin(actual).mean() >= minimum
    assert not {"CCL7", "IL1RN"} & sets(adata)["stim"]
    largest = table["log2fc"].abs().groupby([table["feature"], table["direction"]]).transform("max")
    assert table["specific"].sum() >= 100
    assert (table["log2fc"].abs() == largest)[table["specific"]].all()
