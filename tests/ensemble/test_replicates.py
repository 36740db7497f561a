"""The choice of biological replicates, and designs with stray cells, small samples and batches."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import everything, jaccard, run, sets, top, truth
from simulate_studies import RESPONSE_COUNT, build_obs, count_responsive, simulate_counts, simulate_response

import resvae as rv
from resvae._data.design import read_design

MAX_FALSE_COUNT = 2
PAIRED = ["ab"] * 4


def read_obs_design(obs, groupby="arm", sample_key="auto", **options):
    adata = ad.AnnData(obs=obs.set_axis(np.arange(len(obs)).astype(str)))
    return read_design(adata, None, [groupby], sample_key=sample_key, **options)


def get_sample_key(obs, **options):
    samples = read_obs_design(obs, **options).samples
    return None if samples is None else samples.name


def get_replicates(adata, group="b", **options):
    return everything(adata, group=group, **options)["replicates"].iloc[0]


def count_selected(adata):
    return sum(len(rv.get.features(adata, direction=direction)) for direction in ("up", "down"))


def assert_response_found(adata, min_fraction=0.9):
    true_count, false_count = count_responsive(rv.get.features(adata, "b")["feature"])
    assert true_count >= min_fraction * RESPONSE_COUNT
    assert false_count <= 5


@pytest.mark.parametrize("arms", ["aaaabbbb", PAIRED, "aaaabbbc", "aaab", ["ab", "ab", "a", "b"]], ids=str)
@pytest.mark.parametrize("name", ["donor", "Patient_ID", "mouse.number", "ind", "sample", "replicate", "orig.ident"])
def test_conventional_column_is_chosen_in_any_design(arms, name):
    assert get_sample_key(build_obs(arms).rename(columns={"donor": name})) == name


@pytest.mark.parametrize("name", ["technical_replicate", "donor_sex", "sample_type", "index", "library_size"])
def test_other_column_names_are_ignored(name):
    assert get_sample_key(build_obs().rename(columns={"donor": name})) is None


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"sample": "library", "donor": "donor"}, "donor"),
        ({"sample": "library", "replicate": "donor"}, "replicate"),
        ({"replicate": "run", "sample": "donor"}, "sample"),
        ({"orig.ident": "run", "sample": "library"}, "sample"),
        ({"sample": "arm", "replicate": "donor"}, "replicate"),
        ({"donor": "constant", "sample": "library"}, "sample"),
        ({"sample": "arm"}, None),
    ],
)
def test_donors_are_preferred_to_libraries_and_technical_replicates(columns, expected):
    obs = build_obs(PAIRED).assign(run=lambda table: table.index % 3, constant="x")
    assert get_sample_key(pd.DataFrame({"arm": obs["arm"]} | {k: obs[v] for k, v in columns.items()})) == expected


def test_one_donor_per_arm_is_refused_despite_libraries_and_stray_cells():
    obs = build_obs("ab", 90).assign(sample=lambda table: table["donor"] + (table.index % 3).astype(str))
    obs.loc[0, "arm"] = "b"
    with pytest.raises(ValueError, match=r"only one level of 'donor'.*sample_key=None"):
        run(simulate_counts(obs), "arm")


def test_stray_cells_of_another_donor_are_no_second_replicate():
    obs = build_obs(["ab"])
    obs.loc[[0, 1, 70], "donor"] = "d1"
    assert get_sample_key(obs) is None


def test_samples_themselves_can_be_compared():
    assert get_sample_key(build_obs(PAIRED).rename(columns={"library": "sample"}), groupby="sample") is None


def test_donors_of_an_atlas_are_pooled_only_by_default():
    obs = pd.DataFrame({"donor": np.repeat(np.arange(200), 30), "arm": np.resize(np.arange(30), 6000)})
    assert len(read_obs_design(obs).samples.labels) == 20
    assert len(read_obs_design(obs, sample_key="donor").samples.labels) == 200
    assert len(read_obs_design(obs.assign(arm=obs["donor"] % 30)).samples.labels) == 200


@pytest.mark.parametrize(
    ("arms", "expected"),
    [("aaaabbbb", "8, unpaired"), ("aaaabbbc", "8, unpaired"), ("aaab", "4, unpaired"), (PAIRED, "4, paired")],
    ids=str,
)
@pytest.mark.parametrize("stray_count", [0, 1, 6])
def test_null_study_selects_nothing(arms, expected, stray_count):
    adata = simulate_counts(build_obs(arms), {"donor": 0.3, "library": 0.2})
    adata.obs.loc[adata.obs_names[: 35 * stray_count : 35], "arm"] = "b"
    assert count_selected(run(adata, "arm")) <= MAX_FALSE_COUNT
    assert get_replicates(adata) == f"donor: {expected}"


@pytest.mark.parametrize("arms", ["aaaabbbb", PAIRED], ids=str)
@pytest.mark.parametrize("has_response", [False, True])
def test_soft_labels_are_tested_between_donors(arms, has_response):
    obs = build_obs(arms)
    share = np.clip(np.where(obs["arm"] == "b", 0.8, 0.2) + np.random.default_rng(0).normal(0, 0.1, len(obs)), 0, 1)
    adata = simulate_counts(obs, {"library": 0.2}, np.log(6) * share * has_response)
    adata.obsm["soft"] = pd.DataFrame({"a": 1 - share, "b": share}, adata.obs_names)
    run(adata, None, memberships="soft")
    assert get_replicates(adata) == ("donor: 4, paired" if arms == PAIRED else "donor: 8, unpaired")
    if has_response:
        assert_response_found(adata, 0.8)
    else:
        assert count_selected(adata) <= MAX_FALSE_COUNT


@pytest.mark.parametrize("stray_count", [2, 40])
def test_misassigned_cells_change_neither_the_design_nor_the_genes(stray_count):
    adata = simulate_response(build_obs(cell_count=120))
    expected = sets(run(adata, "arm"))["b"]
    strays = adata.obs_names[: 480 : 480 // stray_count]
    adata.obs.loc[strays, "donor"] = np.resize(["d4", "d5", "d6", "d7"], stray_count)
    assert jaccard(sets(run(adata, "arm"))["b"], expected) >= 0.9
    assert get_replicates(adata) == "donor: 8, unpaired"


def test_small_sample_is_no_replicate_and_causes_no_finding():
    obs = pd.concat([build_obs("aaabb"), build_obs("aaabbb", 4).query("donor == 'd5'")], ignore_index=True)
    adata = run(simulate_counts(obs, log_folds=3 * (obs["donor"] == "d5")), "arm")
    assert count_selected(adata) == 0
    assert get_replicates(adata) == "donor: 5, unpaired"


def test_arm_of_one_small_sample_is_not_tested():
    obs = pd.concat([build_obs("aaa"), build_obs("aaab", 6).query("arm == 'b'")], ignore_index=True)
    with pytest.warns(UserWarning, match="Too few levels of 'donor'"):
        assert count_selected(run(simulate_response(obs), "arm")) == 0


def test_many_small_samples_are_pooled():
    obs = pd.concat([build_obs("ab", 15), build_obs("ab" * 17, 5)], ignore_index=True)
    adata = run(simulate_response(obs), "arm")
    assert get_replicates(adata) == "donor: 18, unpaired"
    assert_response_found(adata)


@pytest.mark.parametrize("donor_count", [2, 5])
def test_markers_are_kept_also_for_a_type_of_one_donor(donor_count):
    adata = rv.datasets.planted_markers((200, 150, 100, 60, 30), n_genes=600, n_markers=20, mean_count=2)
    is_private = adata.obs["cell_type"] == "type4"
    adata.obs["donor"] = np.where(is_private, 0, np.random.default_rng(0).integers(donor_count, size=adata.n_obs))
    selected = sets(run(adata))
    for label, markers in truth(adata).items():
        assert len(selected[label] & markers) >= 0.8 * len(markers)
        assert len(selected[label] - markers) <= 3
    assert get_replicates(adata, "type4") == "donor: 1, paired"


def test_shuffled_labels_with_one_cell_per_donor_select_nothing():
    adata = rv.datasets.planted_markers((300, 200, 40, 4, 4), n_genes=600, fold=100)
    adata.obs["cell_type"] = np.random.default_rng(0).permutation(adata.obs["cell_type"])
    adata.obs["donor"] = adata.obs.groupby("cell_type").cumcount() % 4
    assert count_selected(run(adata)) <= MAX_FALSE_COUNT


@pytest.mark.parametrize("arms", ["aaaabbbb", PAIRED], ids=str)
@pytest.mark.parametrize("layout", ["shared lanes", "lanes of one donor", "libraries"])
def test_batches_within_donors_cost_no_power(arms, layout):
    obs = build_obs(arms)
    lane = pd.Series(np.random.default_rng(0).choice(list("123456"), len(obs)))
    obs["batch"] = {"shared lanes": lane, "lanes of one donor": obs["donor"] + lane, "libraries": obs["library"]}[
        layout
    ]
    adata = simulate_response(obs, deviations={"donor": 0.2, "batch": 0.1})
    expected = everything(run(adata, "arm"), group="b")
    actual = everything(run(adata, "arm", batch_key="batch"), group="b")
    assert actual["log2fc_se"].median() <= 1.05 * expected["log2fc_se"].median()
    assert_response_found(adata)


@pytest.mark.parametrize("sample_key", ["donor", None])
@pytest.mark.parametrize("dtype", [float, str])
def test_unbalanced_batches_within_donors_are_no_finding(sample_key, dtype):
    obs = build_obs(PAIRED, 100)
    is_middle = np.random.default_rng(0).random(len(obs)) < np.where(obs["arm"] == "a", 0.85, 0.15)
    obs["chemistry"] = np.where(is_middle, 2, 1 + 2 * (obs.index % 2)).astype(dtype)
    adata = simulate_counts(obs, {"chemistry": 0.5})
    assert count_selected(run(adata, "arm", sample_key=sample_key)) > 100
    assert count_selected(run(adata, "arm", sample_key=sample_key, batch_key="chemistry")) <= MAX_FALSE_COUNT


def test_batches_between_donors_are_no_finding():
    obs = build_obs("a" * 8 + "b" * 8, 30)
    obs["site"] = obs["donor"].isin([f"d{index}" for index in (0, 1, 2, 3, 4, 5, 6, 8)])
    adata = simulate_counts(obs, {"donor": 0.1, "site": 0.6})
    assert count_selected(run(adata, "arm")) > 20
    assert count_selected(run(adata, "arm", batch_key="site")) <= MAX_FALSE_COUNT


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("x", [1, 2, 3, 1, 2, 3, 1, 2], "batch"),
        ("x", [3, 7, 7, 3, 7, 3, np.nan, 3], "batch"),
        ("x", [20240101, 20240315] * 4, "batch"),
        ("seq_run", [11, 12, 13, 14, 15, 11, 12, 13], "batch"),
        ("age", [25, 31, 44, 58, 25, 36, 61, 70], "covariate"),
        ("x", [0.5, 1.5] * 4, "covariate"),
    ],
)
def test_float_column_is_read_as_batches_or_as_a_covariate(name, values, expected):
    obs = build_obs().assign(**{name: np.repeat(values, 60).astype(float)})
    assert read_obs_design(obs, batch_keys=[name]).factors[-1].role == expected


def test_memory_check_counts_batches(monkeypatch):
    adata = simulate_counts(build_obs(PAIRED).assign(lane=lambda table: table.index % 200))
    monkeypatch.setattr("resvae._ensemble.limits.get_available_bytes", lambda: 5e6)
    run(adata, "arm")
    with pytest.raises(MemoryError, match="202 labels and batches"):
        run(adata, "arm", batch_key="lane")


@pytest.mark.parametrize("arms", ["aaaabbbb", "aabb", PAIRED], ids=str)
@pytest.mark.parametrize("has_response", [False, True])
def test_one_row_per_sample_gives_the_result_of_the_cells(arms, has_response):
    cells = (simulate_response if has_response else simulate_counts)(build_obs(arms), deviations={"library": 0.15})
    sums = sc.get.aggregate(cells, ["donor", "arm"], "sum")
    rows = ad.AnnData(np.asarray(sums.layers["sum"]), obs=sums.obs[["donor", "arm"]], var=sums.var)
    expected, actual = (everything(run(data, "arm"), group="b").set_index("feature") for data in (cells, rows))
    assert get_replicates(rows) == get_replicates(cells)
    assert actual["stat"].corr(expected["stat"]) > 0.95
    assert (actual["selected"] != expected["selected"][actual.index]).sum() <= 5
    if has_response:
        assert count_responsive(top(rows, 20)["b"]) == (20, 0)
