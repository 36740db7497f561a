from dataclasses import replace

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import real, run, saved_and_read
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import resvae as rv
from resvae._inference.prediction import decode_profiles
from resvae._stats.label_likelihood import MultinomialModel
from resvae._stats.label_transfer import calibrate_scores
from resvae._storage.member_weights import build_result_from_weights
from resvae._storage.results import read_result, write_results


def simulate_types(sizes=(300, 200, 160, 140), **options):
    return rv.datasets.planted_markers(sizes, **{"n_genes": 400, "n_markers": 15} | options)


@pytest.fixture(scope="module")
def _reference():
    return run(simulate_types()[::2].copy())


@pytest.fixture
def reference(_reference):
    return _reference.copy()


@pytest.fixture
def query():
    return simulate_types()[1::2].copy()


def compute_accuracy(query, column="cell_type"):
    return (query.obs["predicted"].astype(str) == query.obs[column].astype(str)).mean()


def run_predict(query, reference, **options):
    rv.tl.predict(query, reference, **options)
    return query


def test_the_slots_agree_and_survive_saving(query, tmp_path):
    names = ["CD4+/CD25 T", "B", "=1", "é"]
    query.obs["cell_type"] = query.obs["cell_type"].cat.rename_categories(names)
    reference = run(query.copy())
    query.X = sparse.diags_array(np.arange(query.n_obs) > 0, dtype=np.float32) @ query.X
    query = saved_and_read(run_predict(query, reference), tmp_path / "query.zarr")
    table, labels = query.obsm["predicted"], query.obs["predicted"]
    assert list(labels.cat.categories) == names
    assert list(table) == ["CD4+|CD25 T", *names[1:]]
    assert compute_accuracy(query) > 0.95
    assert pd.isna(labels.iloc[0])
    np.testing.assert_allclose(table.sum(axis=1), labels.notna(), atol=1e-5)
    np.testing.assert_array_equal(table.max(axis=1), query.obs["predicted_confidence"])
    np.testing.assert_array_equal(table.to_numpy().argmax(axis=1)[labels.notna()], labels.dropna().cat.codes)
    assert len(rv.get.feature_sets(run(query, None, memberships="predicted"))["B"]) >= 10


@pytest.mark.parametrize("seed", range(4))
def test_another_technology_with_missing_genes(query, reference, seed):
    rng = np.random.default_rng(seed)
    efficiency = np.minimum(rng.lognormal(-0.7, 0.7, query.n_vars), 1)
    query.X = sparse.csr_matrix(rng.binomial(query.X.toarray().astype(int), efficiency).astype(np.float32))
    query = query[:, rng.permutation(query.n_vars)[:300]].copy()
    assert compute_accuracy(run_predict(query, reference)) > 0.85


def test_neither_order_nor_scale_nor_storage_matters(query, reference, tmp_path, monkeypatch):
    query.write_h5ad(tmp_path / "query.h5ad")
    other = query[::-1, ::-1].copy()
    sc.pp.normalize_total(other)
    sc.pp.log1p(other)
    expected = run_predict(query, reference).obsm["predicted"]
    np.testing.assert_allclose(run_predict(other, reference).obsm["predicted"][::-1], expected, atol=1e-3)
    monkeypatch.setattr("resvae._data.blocks._VALUES_PER_BLOCK", 5000)
    backed = ad.read_h5ad(tmp_path / "query.h5ad", backed="r")
    np.testing.assert_allclose(run_predict(backed, reference).obsm["predicted"], expected, atol=1e-4)
    monkeypatch.setattr("resvae._inference.prediction._SAMPLE_SIZE_RANGE", (150, 150))
    assert compute_accuracy(run_predict(backed, reference)) > 0.95
    backed.file.close()


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_the_reference_needs_no_cells(query, reference, tmp_path, suffix):
    expected = run_predict(query, reference).obsm["predicted"]
    pd.testing.assert_frame_equal(run_predict(query, ad.AnnData(uns=reference.uns)).obsm["predicted"], expected)
    reference = saved_and_read(reference, tmp_path / "first.h5ad")  # copies have one dtype, and are renamed together
    reference.rename_categories("cell_type", list("dcba"))
    saved_and_read(reference, path := tmp_path / f"reference.{suffix}")
    pd.testing.assert_frame_equal(run_predict(query, path).obsm["predicted"], expected.set_axis(list("dcba"), axis=1))


@pytest.mark.parametrize("n_cells", [1, 5, 70])
def test_a_query_of_one_type(query, reference, n_cells):
    for cells in query.obs.groupby("cell_type", observed=True).indices.values():
        assert compute_accuracy(run_predict(query[cells[:n_cells]].copy(), reference)) >= 0.8


def test_a_type_that_the_reference_lacks_is_unknown():
    adata = simulate_types(n_genes=1000, n_markers=40)
    new = (adata.obs["cell_type"] == "type3").to_numpy()
    reference = run(adata[~new][::2].copy())
    unknown = run_predict(adata, reference).obs["predicted"].isna().to_numpy()
    assert unknown[new].mean() > 0.8
    assert unknown[~new].mean() < 0.05
    with pytest.warns(UserWarning, match="Most cells are unknown"):
        run_predict(adata[new].copy(), reference)


def test_labels_without_differences_get_low_confidence(query, reference):
    reference.obs["cell_type"] = np.random.default_rng(0).choice(list("abcd"), reference.n_obs)
    assert run_predict(query, run(reference)).obs["predicted_confidence"].mean() < 0.6


@pytest.mark.parametrize(
    ("design", "factor"),
    [
        ({"groupby": ["cell_type", "condition"]}, None),
        ({"groupby": ["cell_type", "condition"]}, "condition"),
        ({"groupby": "condition", "reference": "ctrl", "within": "cell_type", "sample_key": "donor"}, "cell_type"),
        ({"groupby": "condition", "reference": "ctrl", "batch_key": "cell_type"}, "condition"),
        ({"groupby": None, "memberships": "soft"}, None),
        ({"groupby": "condition", "memberships": "soft"}, "soft"),
    ],
)
def test_any_design_of_the_reference(design, factor):
    adata = rv.datasets.donor_study(3, type_sizes=(50, 40), n_genes=400)
    adata.obsm["soft"] = pd.get_dummies(adata.obs["cell_type"]) * 0.8 + 0.1
    query = run_predict(adata[1::2].copy(), run(adata[::2].copy(), **design), factor=factor)
    assert compute_accuracy(query, "condition" if factor == "condition" else "cell_type") > 0.85


def test_peaks_are_matched_by_overlap(mdata, tmp_path):
    run(mdata).write_h5mu(tmp_path / "reference.h5mu")
    peaks = mdata["atac"][:, ::-1].copy()
    peaks.var_names = [f"1-{start + 200}-{start + 800}" for start in range(1000 * peaks.n_vars, 0, -1000)]
    assert compute_accuracy(run_predict(peaks, tmp_path / "reference.h5mu", modality="atac")) > 0.93
    query = md.MuData({"rna": mdata["rna"].copy(), "peaks": peaks})
    assert compute_accuracy(run_predict(query, mdata["rna"], modality="rna")["rna"]) > 0.93
    peaks.var_names = "chr2" + peaks.var_names.str.removeprefix("1")
    with pytest.raises(ValueError, match="assembly"):
        rv.tl.predict(peaks, mdata["atac"])


@pytest.mark.parametrize(
    ("rename", "cause"),
    [
        (lambda name: name.upper(), "letter case"),
        (lambda name: f"{name}.12", "version"),
        (lambda name: f"ENSG00000{name[4:]:0>6}", "data have Ensembl IDs"),
        (lambda name: f"chr1:{name[4:]}-9999", "same modality"),
        (lambda name: f"other {name}", "same kind of var_names"),
    ],
)
def test_names_that_do_not_match(query, reference, rename, cause):
    names = query.var_names
    query.var_names = [*names[:3], *map(rename, names[3:])] if cause != "same modality" else names.map(rename)
    with pytest.raises(ValueError, match=cause):
        rv.tl.predict(query, reference)
    assert "predicted" not in query.obs
    query.var["original"] = names
    assert compute_accuracy(run_predict(query, reference)) > 0.95


def test_bad_input(query, reference, tmp_path):
    (tmp_path / "notes.h5ad").write_text("text")
    for source, options, message in [
        (query, {}, "Run rv.tl.ensemble"),
        (tmp_path / "notes.h5ad", {}, "not an h5ad"),
        (reference, {"factor": "celltype"}, "Did you mean 'cell_type'"),
        (reference, {"key_added": "cell_type"}, "Choose another key_added"),
        (reference, {"key_added": "a/b"}, "without '/'"),
    ]:
        with pytest.raises(ValueError, match=message):
            rv.tl.predict(query, source, **options)


def test_sorted_blood_cells_from_pbmc3k():
    query = run_predict(real("pbmc_facs_zheng.h5ad"), run(real("pbmc3k.h5ad")))
    unknown, labels = query.obs["predicted"].isna(), query.obs["cell_type"]
    assert unknown[labels == "CD34+"].mean() > 0.8
    assert unknown[labels != "CD34+"].mean() < 0.1
    assert (query.obs["predicted"][labels == "CD19+ B"] == "B").mean() > 0.98


def test_a_missing_relative_is_unknown_though_it_has_its_familys_markers():
    rng, block = np.random.default_rng(0), np.arange(600) // 30
    # Types 0 to 2 share blocks 0 to 2. Besides those, each type has one block of its own.
    kind = np.repeat(np.arange(6), 80)
    high = (block == kind[:, None] + 3) | ((block < 3) & (kind[:, None] < 3))
    adata = ad.AnnData(rng.poisson(np.where(high, 4, 0.3)).astype(np.float32), obs={"cell_type": kind.astype(str)})
    reference, query = adata[(kind != 1) & (np.arange(480) % 2 == 0)].copy(), adata[1::2].copy()
    rv.tl.predict(query, run(reference))
    unknown = query.obs["predicted"].isna().groupby(query.obs["cell_type"].to_numpy()).mean()
    assert unknown.pop("1") > 0.9
    assert unknown.max() < 0.05


def simulate_tissue(seed, sizes=(120, 100, 80, 60), names=None):
    """Return types whose markers depend on `seed`, over housekeeping genes that all tissues share."""
    rng, codes = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    means = np.tile(np.random.default_rng(0).lognormal(-1.5, 1.2, 1000), (len(sizes), 1))
    for row in means:
        row[rng.choice(1000, 60, replace=False)] += 2.5
    labels = pd.Categorical.from_codes(codes, names or [f"type{code}" for code in range(len(sizes))])
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(means[codes]), dtype=np.float32))
    adata.obs["cell_type"], adata.var_names = labels, [f"gene{index}" for index in range(1000)]
    return adata


@pytest.fixture(scope="module")
def tissue_reference():
    return run(simulate_tissue(1)[::2].copy())


@pytest.mark.parametrize("fraction", [1, 0.5, 0.2])
def test_another_tissue_is_unknown_whichever_genes_are_missing(tissue_reference, fraction):
    genes = np.random.default_rng(0).random(1000) < fraction
    with pytest.warns(UserWarning, match="Most cells are unknown"):
        other = run_predict(simulate_tissue(2)[:, genes].copy(), tissue_reference)
    assert other.obs["predicted"].notna().mean() <= 0.1
    assert compute_accuracy(run_predict(simulate_tissue(1)[1::2, genes].copy(), tissue_reference)) > 0.9


@pytest.mark.filterwarnings("ignore:Most cells are unknown")
def test_known_cells_keep_their_labels_beside_another_tissue_and_clusters_get_one_label(tissue_reference, tmp_path):
    query = ad.concat([simulate_tissue(1)[1::2], simulate_tissue(2, (150, 150), ["x", "y"])], index_unique="-")
    query = saved_and_read(run_predict(query, tissue_reference, groupby="cell_type"), tmp_path / "query.h5ad")
    is_other = query.obs["cell_type"].isin(["x", "y"])
    assert compute_accuracy(query[~is_other]) > 0.97
    assert query.obs["predicted_cluster"].isna().equals(is_other)
    table = rv.get.table(query, "predicted").set_index("group")
    assert table["label"].tolist() == ["type0", "type1", "type2", "type3", "", ""]
    assert table.loc[["x", "y"], "unknown_fraction"].min() > 0.9
    assert table.loc["type0", "n_cells"] == 60
    expected = query.obsm["predicted"]["type0"][query.obs["cell_type"] == "type0"].mean()
    assert table.loc["type0", "confidence"] == pytest.approx(expected, abs=1e-4)


def test_zeros_of_an_outer_join_equal_absent_features(tissue_reference):
    query = simulate_tissue(1)[1::2].copy()
    is_measured = np.random.default_rng(0).random(1000) < 0.5
    absent, filled = query[:, is_measured].copy(), query.copy()
    filled.X = sparse.csr_matrix(query.X.toarray() * is_measured)
    for adata in (absent, filled):
        rv.tl.predict(adata, tissue_reference)
        rv.tl.score_cells(adata, tissue_reference)
    np.testing.assert_allclose(filled.obsm["predicted"], absent.obsm["predicted"], atol=1e-4)
    np.testing.assert_allclose(filled.obs["score_cells_type0"], absent.obs["score_cells_type0"], atol=0.02)

    joined = ad.concat([query[::2], query[1::2, np.arange(1000) % 4 > 0]], join="outer", label="batch")
    with pytest.warns(UserWarning, match="outer join"):
        assert compute_accuracy(run_predict(joined, tissue_reference)) > 0.97


def test_ensembl_ids_and_symbols_match_each_other(query, reference):
    def convert_to_ids(adata, suffix=""):
        adata = adata.copy()
        adata.var["feature_name"] = adata.var_names
        adata.var_names = [f"ENSG{index:011}{suffix}" for index in range(adata.n_vars)]
        return adata

    expected, id_reference = run_predict(query.copy(), reference).obsm["predicted"], run(convert_to_ids(reference))
    without_symbols = convert_to_ids(query, ".7")
    del without_symbols.var["feature_name"]
    for pair in [(convert_to_ids(query), reference), (query, id_reference), (without_symbols, id_reference)]:
        np.testing.assert_allclose(run_predict(*pair).obsm["predicted"], expected, atol=1e-4)


@pytest.mark.parametrize("log_fold", [0, 1.5])
def test_donor_effects_are_no_evidence_for_an_arm(log_fold):
    rng, donors = np.random.default_rng(0), np.repeat(np.arange(16), 30)
    log_means = rng.normal(0, 1, 400) + rng.normal(0, 0.4, (16, 400))[donors]
    log_means += log_fold * np.outer(donors % 2, np.arange(400) < 40)
    adata = ad.AnnData(rng.poisson(np.exp(log_means)).astype(np.float32))
    adata.obs["donor"], adata.obs["arm"] = donors.astype(str), np.where(donors % 2, "b", "a")
    query = run_predict(adata[donors >= 8].copy(), run(adata[donors < 8].copy(), "arm", sample_key="donor"))
    if log_fold:
        assert compute_accuracy(query, "arm") > 0.95
    else:
        assert query.obs["predicted_confidence"].quantile(0.9) < 0.75


@pytest.fixture(scope="module")
def _paired():
    """Four types. The genes tell only the first digit of the label, and the proteins only the second."""
    rng, codes = np.random.default_rng(0), np.arange(600) // 150
    genes = rng.poisson(np.where(np.arange(300) // 30 == codes[:, None] // 2, 2.0, 0.5))
    proteins = rng.poisson(np.where(np.arange(20) // 3 == codes[:, None] % 2, 60, 20) * rng.gamma(10, 0.1, (600, 20)))
    modalities = {}
    for name, counts in {"rna": genes, "adt": proteins}.items():
        modalities[name] = adata = ad.AnnData(sparse.csr_matrix(counts, dtype=np.float32))
        adata.obs["cell_type"] = pd.Categorical.from_codes(codes, ["00", "01", "10", "11"])
        adata.var_names = name + adata.var_names
    reference = run(md.MuData({name: adata[::2].copy() for name, adata in modalities.items()}))
    return {name: adata[1::2] for name, adata in modalities.items()}, reference


@pytest.fixture
def paired(_paired):
    return {name: adata.copy() for name, adata in _paired[0].items()}, _paired[1]


def test_modalities_give_one_answer_that_neither_gives_alone(paired, tmp_path):
    modalities, reference = paired
    query = saved_and_read(run_predict(md.MuData(modalities), reference, groupby="cell_type"), tmp_path / "query.h5mu")
    expected = query["rna"].obs["cell_type"].astype(str)
    assert (query.obs["predicted"].astype(str) == expected).mean() > 0.93
    assert query.obs["predicted_cluster"].tolist() == expected.tolist()
    assert rv.get.table(query, "predicted")["label"].tolist() == ["00", "01", "10", "11"]
    assert query.obsm["predicted"].shape == (300, 4)
    assert "predicted" not in query["rna"].obs
    for name, digit in (("rna", 0), ("adt", 1)):
        alone = run_predict(modalities[name], reference)
        assert (alone.obs["predicted"].astype(str).str[digit] == expected.str[digit]).mean() > 0.93
        assert alone.obs["predicted_confidence"].mean() < 0.8
        single = run_predict(md.MuData({name: modalities[name].copy()}), reference)
        np.testing.assert_allclose(single.obsm["predicted"], alone.obsm["predicted"], atol=1e-5)


def test_cells_may_lack_a_modality_and_be_in_another_order(paired):
    (rna, adt), reference, remainders = paired[0].values(), paired[1], np.arange(300) % 5
    query = md.MuData({"rna": rna[remainders != 0].copy(), "adt": adt[remainders != 1][::-1].copy()})
    labels = run_predict(query, reference).obs["predicted"].astype(str)[rna.obs_names]
    expected = rna.obs["cell_type"].astype(str)
    assert (labels == expected)[remainders > 1].mean() > 0.93
    assert (labels.str[1] == expected.str[1])[remainders == 0].mean() > 0.9
    assert (labels.str[0] == expected.str[0])[remainders == 1].mean() > 0.9


def test_feature_types_in_one_matrix_are_modalities(paired):
    def concatenate(modalities):
        return ad.concat(dict(modalities), axis=1, label="feature_types", merge="first")

    reference = concatenate(paired[1].mod)
    reference.obsm.clear()
    paired[0]["adt"].X *= 5  # stronger staining
    assert compute_accuracy(run_predict(concatenate(paired[0]), run(reference))) > 0.93


def test_likelihood_stage_works_alone_and_without_decoded_profiles(query, reference):
    result = read_result(reference, "resvae")
    without_baseline = replace(result.fit, decoders=replace(result.fit.decoders, baseline=None, sqrt_moment_ratio=None))
    for fit in (result.fit, without_baseline):
        profiles = decode_profiles(fit, "cell_type")
        model = MultinomialModel.from_profiles(profiles, 50)
        best = model.compute_log_likelihoods(sparse.csr_array(query.X[:, result.detected])).argmax(axis=1)
        assert np.mean(profiles.label_codes[best] == query.obs["cell_type"].cat.codes) > 0.95


@given(st.integers(0, 1000), st.sampled_from([0.1, 10, 1e4]))
def test_calibration_keeps_the_best_label_and_gives_probabilities(seed, scale):
    scores = np.random.default_rng(seed).normal(0, scale, (20, 5))
    probabilities = calibrate_scores(scores, np.arange(5))
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    np.testing.assert_array_equal(probabilities.argmax(axis=1), scores.argmax(axis=1))


def test_a_result_without_a_fit_scores_new_cells_against_the_reference(query, reference):
    result = read_result(reference, "resvae")
    fitless = build_result_from_weights(
        rv.get.weights(reference),
        result.features,
        result.groups["group"].tolist(),
        factor="program",
        settings=result.settings,
    )
    write_results(reference, "programs", {None: fitless})
    one_type = query[query.obs["cell_type"] == "type1"].copy()
    for adata in (query, one_type):
        rv.tl.score_cells(adata, reference, key="programs")
    scores = one_type.obs["score_cells_type1"]
    assert scores.mean() > 0.3
    np.testing.assert_allclose(scores, query.obs["score_cells_type1"][one_type.obs_names], atol=1e-5)


@pytest.mark.filterwarnings("ignore:Most cells are unknown")
def test_pancreas_and_a_missing_type_get_no_confident_blood_label():
    blood = real("pbmc3k.h5ad")
    reference = run(blood[::2][blood.obs["cell_type"][::2] != "NK"].copy())
    assert run_predict(real("pancreas_grun.h5ad"), reference).obs["predicted"].notna().mean() <= 0.1
    obs = run_predict(blood[1::2].copy(), reference).obs
    assert (obs["predicted_confidence"][obs["cell_type"] == "NK"] >= 0.9).mean() <= 0.3
    assert obs["predicted"][obs["cell_type"] != "NK"].isna().mean() <= 0.05
