import csv
import math

import numpy as np
import pandas as pd
import pytest
from helpers import real, run, saved_and_read, shared
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

import resvae as rv
from resvae._stats.multiple_testing import adjust_log10_pvalues
from resvae._stats.overrepresentation import compute_log10_hypergeometric_tail, run_stratified_test

GENES = [f"GENE{letter}" for letter in "ABCDEFGHIJKL"]
SETS = {"hit": [*GENES[:4], "GENEL", "ELSEWHERE"], "miss": GENES[5:8], "tiny": GENES[:1]}


@pytest.fixture
def adata(with_sets):
    return with_sets(GENES, {"a": ["GENEC", "GENEA", "GENEB"], "b/é": []}, undetected=GENES[10:])


def test_known_values(adata, tmp_path):
    rv.tl.enrich(adata, SETS)
    table = rv.get.table(adata, "enrich")
    # All 3 selected genes are among the set's 4, of 10 modelled genes: C(4, 3) / C(10, 3).
    assert table.iloc[0].to_dict() == pytest.approx(
        {"factor": "cell_type", "group": "a", "term": "hit", "n_selected": 3, "term_size": 4, "overlap": 3}
        | {"expected": 1.2, "fold": 2.5, "pval": 4 / 120, "pval_adj": 8 / 120, "genes": "GENEC;GENEA;GENEB"}
    )
    assert table["term"].tolist() == ["hit", "miss"] * 2
    assert table["pval"][1:].tolist() == [1, 1, 1]
    pd.testing.assert_frame_equal(rv.get.table(saved_and_read(adata, tmp_path / "a.h5ad"), "enrich"), table)


def test_every_source_gives_one_table(adata, write):
    network = pd.DataFrame([(term, gene, 1.0) for term in SETS for gene in SETS[term] * 2])
    gmt = write("a.gmt", "".join("\t".join([term, "", *genes]) + "\n" for term, genes in SETS.items()))
    rv.tl.enrich(adata, SETS)
    for source in (gmt, str(gmt), network.set_axis(["source", "target", "weight"], axis=1)):
        rv.tl.enrich(adata, source, key_added="other")
        pd.testing.assert_frame_equal(rv.get.table(adata, "other"), rv.get.table(adata, "enrich"))


def test_direction(adata):
    rv.tl.enrich(adata, SETS, direction="down")
    assert rv.get.table(adata, "enrich").query("overlap > 0")["group"].tolist() == ["b/é"]


@pytest.mark.parametrize(
    ("sets", "options", "message"),
    [
        ({"x": [7157, 1956, 920.0]}, {}, "Entrez numbers.*symbols"),
        ({"x": ["ENSG00000141510.3"]}, {}, "Ensembl IDs with a version"),
        ({"x": ["Genea", "Geneb", "Genec", "GENED"]}, {}, "human and mouse.*'Genea' against 'GENEA'"),
        ({"x": ["OTHER"]}, {}, "Only 0 of 1"),
        (SETS, {"min_size": 5}, "1 to 4 genes"),
        (SETS, {"key_added": "a/b"}, "without '/'"),
        (pd.DataFrame({"x": [1]}), {}, "'source' and 'target'"),
    ],
)
def test_mismatches_name_the_cause(adata, sets, options, message):
    with pytest.raises(ValueError, match=message):
        rv.tl.enrich(adata, sets, **options)
    assert "resvae_tables" not in adata.uns


def test_ignore_case(adata):
    rv.tl.enrich(adata, {"x": ["Genea", "Geneb", "Genec"]}, ignore_case=True)
    assert rv.get.table(adata, "enrich")["genes"][0] == "GENEC;GENEA;GENEB"


@given(st.integers(1, 400), st.data())
def test_the_tail_is_scipys(n_items, data):
    members, drawn = (data.draw(st.integers(0, n_items)) for _ in range(2))
    observed = np.arange(max(0, members + drawn - n_items), min(members, drawn) + 1)
    expected = stats.hypergeom.sf(observed - 1, n_items, members, drawn)
    np.testing.assert_allclose(
        10 ** compute_log10_hypergeometric_tail(observed, n_items, members, drawn), expected, rtol=1e-9
    )


def test_the_tail_at_the_size_of_a_peak_set():
    observed = np.array([0, 150, 200, 201, 260, 700])
    expected = stats.hypergeom.sf(observed - 1, 200_000, 20_000, 2000)
    np.testing.assert_allclose(
        10 ** compute_log10_hypergeometric_tail(observed, 200_000, 20_000, 2000), expected, rtol=1e-7
    )


def test_the_tail_is_finite_beyond_the_smallest_float():
    ways = sum(math.comb(1000, k) * math.comb(19_000, 1000 - k) for k in range(900, 1001))
    expected = math.log10(ways) - math.log10(math.comb(20_000, 1000))
    assert expected < -1000
    assert compute_log10_hypergeometric_tail(900, 20_000, 1000, 1000) == pytest.approx(expected, rel=1e-10)


@given(st.lists(st.floats(1e-300, 1), min_size=2, max_size=20))
def test_the_adjustment_is_scipys(pvals):
    rows = np.array([pvals, pvals[::-1]])
    np.testing.assert_allclose(
        10 ** adjust_log10_pvalues(np.log10(rows)), stats.false_discovery_control(rows, axis=1), 1e-9
    )


def test_a_name_with_a_semicolon_stays_one_gene(with_sets):
    adata = with_sets(["AB3;1", "AB3;2", "C", "D"], {"x": ["AB3;2", "C"], "y": []})
    rv.tl.enrich(adata, {"set": ["AB3;1", "AB3;2", "C"]})
    assert list(csv.reader(rv.get.table(adata, "enrich")["genes"][:1], delimiter=";")) == [["AB3;2", "C"]]


@given(st.integers(0, 1000))
def test_the_matched_test_bounds_the_exact_one(seed):
    rng = np.random.default_rng(seed)
    bins, member = np.arange(90) % 3, rng.random(90) < np.tile([0.1, 0.3, 0.6], 30)
    selected = rng.random(90) < 0.1 + 0.5 * member
    chances = [1]
    for in_bin in (bins == number for number in range(3)):
        chances = np.convolve(chances, stats.hypergeom.pmf(range(31), 30, member[in_bin].sum(), selected[in_bin].sum()))
    found = run_stratified_test(selected[None], sparse.csr_array(member[None]), bins)
    assert found["expected"].item() == pytest.approx(chances @ np.arange(91))
    if found["overlap"] >= found["expected"] + 1:
        assert 10 ** found["log10_pval"] >= chances[found["overlap"].item() :].sum()


def test_interferon_signalling_in_stimulated_cells():
    adata = run(real("kang_ifnb.h5ad"), "condition")
    rv.tl.enrich(adata, shared("data/ref/ReactomePathways.gmt"))
    best = rv.get.table(adata, "enrich").query("group == 'stim'")["term"][:3]
    assert best.str.contains("Interferon.alpha.beta").any()


def test_all_levels_and_both_directions_in_one_call():
    adata = run(rv.datasets.donor_study(), "condition", within="cell_type", reference="ctrl")
    sets = {"up": rv.get.feature_sets(adata)["stim"], "first": adata.var_names[:50]}
    rv.tl.enrich(adata, sets, by_level=True, direction="both", key_added="all")
    table = rv.get.table(adata, "all")
    assert set(table["level"]) == set(adata.obs["cell_type"])
    assert table.query("term == 'up'").groupby("direction")["pval"].median().le(1e-6).to_dict() == {"down": 0, "up": 1}
    for (level, direction), rows in table.groupby(["level", "direction"]):
        rv.tl.enrich(adata, sets, within=level, direction=direction)
        rows = rows.drop(columns=["level", "direction"]).reset_index(drop=True)
        pd.testing.assert_frame_equal(rows, rv.get.table(adata, "enrich"))
    ticks = [tick.get_text() for tick in rv.pl.enrichment(adata, "all", show=False).get_xticklabels()]
    assert ticks == [f"{name}, {direction}" for direction in ("up", "down") for name in table["level"].unique()]
    assert len(rv.pl.enrichment(adata, "all", within=level, show=False).get_xticks()) == 2
    with pytest.raises(ValueError, match=f"within={level!r} must be omitted"):
        rv.tl.enrich(adata, sets, within=level, by_level=True)


def test_by_level_needs_levels(adata):
    with pytest.raises(ValueError, match="needs a result with levels"):
        rv.tl.enrich(adata, SETS, by_level=True)
