"""Samples as replicates, a control, the response of each type, and covariates."""

import numpy as np
import pytest
from helpers import everything, run, sets, small, top, truth
from hypothesis import given, settings
from hypothesis import strategies as st

import resvae as rv
from resvae._storage.results import read_result

WITHIN = {"within": "cell_type", "sample_key": "donor", "reference": "ctrl", "n_members": 10}


def get_responsive_genes(adata, *levels):
    return set(adata.var_names[adata.var["responds_in"].isin(levels)])


@pytest.fixture(scope="module")
def study():
    return run(rv.datasets.donor_study(5, type_sizes=(100, 60, 40), rng=1), "condition", **WITHIN)


@pytest.fixture
def null():
    return rv.datasets.donor_study(4, paired=False, type_sizes=[150], n_genes=600, n_planted=0, donor_variation=0.5)


def test_donors_that_differ_are_no_finding_by_default(null, caplog):
    assert sum(map(len, sets(run(null.copy(), "condition", sample_key=None)).values())) > 30
    assert not caplog.messages
    assert not any(sets(run(null, "condition")).values())
    assert "tested as replicates" in caplog.text
    assert set(everything(null)["replicates"]) == {"donor: 8, unpaired"}


@pytest.mark.parametrize(("name", "options"), [("orig.ident", {}), ("Patient_ID", {}), ("lane", {"batch_key": "lane"})])
def test_conventional_columns_and_nested_batches_are_samples(null, name, options):
    null.obs = null.obs.drop(columns="sample").rename(columns={"donor": name})
    assert read_result(run(null, "condition", **options), "resvae").settings.sample_key == name


def test_paired_donors_are_replicates_of_a_response():
    adata = rv.datasets.donor_study(6, fold=1)
    del adata.obs["sample"]
    run(adata, "condition", within="cell_type", n_members=10)
    assert everything(adata)["replicates"][0] == "donor: 6, paired"
    assert not any(sets(adata).values())


def test_cells_are_tested_without_a_column_of_replicates(null):
    null.obs = null.obs[["condition"]]
    assert set(everything(run(null, "condition"))["replicates"]) == {"none: cells were tested"}
    assert "sample_agreement" not in everything(null)


@settings(max_examples=6)
@given(st.integers(0, 1000), st.booleans(), st.integers(3, 6))
def test_planted_responses_are_selected_with_few_false_positives(seed, paired, n_donors):
    adata = rv.datasets.donor_study(n_donors, paired=paired, type_sizes=[120], n_planted=40, fold=5, rng=seed)
    selected = sets(run(adata, "condition", sample_key="donor", reference="ctrl", n_members=10))["stim"]
    planted = get_responsive_genes(adata, "all", "type0")
    assert len(selected - planted) <= 0.08 * len(selected)
    assert len(selected & planted) >= 0.75 * len(planted)
    assert everything(adata)["replicates"][0].endswith(", paired" if paired else "unpaired")


def test_tiny_samples_beside_large_ones_are_no_finding():
    adata = rv.datasets.donor_study(8, paired=False, type_sizes=[300], n_genes=600, n_planted=0)
    cell_index = adata.obs.groupby("sample", observed=True).cumcount()
    adata = adata[(adata.obs["condition"] == "ctrl") | (cell_index < 5)].copy()
    assert sum(map(len, sets(run(adata, "condition")).values())) <= 1
    assert (everything(adata)["pval"] < 0.01).mean() < 0.02


def test_shared_and_specific_responses(study):
    shared, particular = get_responsive_genes(study, "all"), get_responsive_genes(study, "type0")
    assert set(top(study, 25)["stim"]) <= shared
    assert len(sets(study)["stim"] & particular) <= 2
    first = rv.get.features(study, "stim", within="type0").set_index("feature")
    assert len(particular & set(first.index[first["specific"]])) >= 22
    assert set(first.index[first["specific"]]) <= particular
    assert not rv.get.features(study, "stim", within="type1")["specific"].any()
    assert first["sample_agreement"][list(particular & set(first.index))].mean() > 0.95
    assert "specific" not in rv.get.features(study)


def test_levels_and_controls_are_checked(study, fitted):
    assert list(sets(study)) == ["stim"]
    assert study.uns["resvae"]["params"]["reference"] == "ctrl"
    with pytest.raises(KeyError, match="Did you mean 'type1'"):
        rv.get.features(study, within="Type1")
    with pytest.raises(ValueError, match="Pass within="):
        rv.get.features(fitted, within="type1")


def test_samples_may_lack_types_and_types_may_lack_a_condition():
    adata = rv.datasets.donor_study(5, type_sizes=(80, 60, 40), rng=2)
    is_dropped = (adata.obs["cell_type"] == "type1") & adata.obs["sample"].isin(["sample0", "sample6"])
    is_dropped |= (adata.obs["cell_type"] == "type2") & (adata.obs["condition"] == "stim")
    adata = run(adata[~is_dropped].copy(), "condition", **WITHIN)
    assert len(sets(adata, within="type1")["stim"] & get_responsive_genes(adata, "all")) >= 20
    assert rv.get.features(adata, within="type1")["replicates"][0] == "donor: 3, paired"
    with pytest.raises(ValueError, match="lacks the labels"):
        rv.get.features(adata, within="type2")


def test_conserved_markers_hold_in_every_donor():
    adata = rv.datasets.donor_study(3, rng=3)
    private = np.flatnonzero(adata.var["marker_of"].isna())[0]
    counts = adata.X.toarray()
    counts[((adata.obs["cell_type"] == "type0") & (adata.obs["donor"] == "donor0")).to_numpy(), private] += 30
    adata.X = counts
    assert adata.var_names[private] in sets(run(adata.copy(), sample_key=None))["type0"]
    selected = rv.get.features(run(adata, sample_key="donor", n_members=10), "type0").set_index("feature")
    assert adata.var_names[private] not in selected.index
    assert selected["sample_agreement"][list(truth(adata)["type0"] & set(selected.index))].mean() > 0.95


def test_each_label_is_compared_with_the_control(adata):
    table = everything(run(adata, reference="type2"))
    assert set(table["group"]) == {"type0", "type1"}
    others = table[(table["group"] == "type0") & table["feature"].isin(truth(adata)["type1"])]
    assert others["log2fc"].median() == pytest.approx(0, abs=0.3)
    assert (others["rival"] == "type1").all()
    assert len(sets(adata, direction="down")["type0"] & truth(adata)["type2"]) >= 8


def test_several_batches_and_a_covariate_are_adjusted_for(caplog):
    adata, rng = small(label_sizes=(300, 300, 300), mean_count=2), np.random.default_rng(0)
    first = (adata.obs["cell_type"] == "type0").to_numpy()
    adata.obs["lane"], adata.obs["day"] = (rng.random(900) < np.where(first, 0.85, 0.15) for _ in range(2))
    adata.obs["stress"] = rng.normal(first * 1.2, 0.5)
    genes, counts = np.flatnonzero(adata.var["marker_of"].isna() & (adata.var["base_mean"] > 1))[:15], adata.X.toarray()
    for columns, name in zip(np.split(genes, 3), ["lane", "day", "stress"], strict=True):
        counts[:, columns] = rng.poisson(np.ravel(adata.X.sum(axis=1)) / 400 * np.exp(adata.obs[name].to_numpy(float)))[
            :, None
        ]
    adata.X = counts
    assert set(adata.var_names[genes]) <= sets(run(adata))["type0"]
    adata.obs.loc[adata.obs_names[:4], "stress"] = np.nan
    assert sets(run(adata, batch_key=["lane", "day", "stress"], n_members=10)) == truth(adata)
    assert caplog.messages == ["4 cells have no value of 'stress' and are left out."]


def test_response_of_binarized_peaks():
    adata = rv.datasets.donor_study(5, type_sizes=(150, 100), rng=4)
    adata.X, adata.var_names = adata.X > 2, [f"chr1:{start}000-{start}500" for start in range(1, 1001)]
    selected = sets(run(adata, "condition", **WITHIN), within="type1")["stim"]
    assert len(selected & get_responsive_genes(adata, "all")) >= max(0.9 * len(selected), 15)
