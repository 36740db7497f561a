"""Files that earlier releases wrote, beside the tables that those releases returned. They are never rewritten."""

import pickle
from pathlib import Path

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest
from helpers import everything, saved_and_read, sets

import resvae as rv
from resvae._storage.results import read_result
from resvae._storage.tables import list_table_names

FORMAT_1 = Path(__file__).parent / "format1"
"""Written by release 0.1.0: two factors, two modalities, a second run, and every kind of table."""
OLD_TABLES = ["link_modalities", "link_modalities_pairs", "consistency", "score_cells", "both", "both_resvae"]
LARGE_FORMAT_2 = Path(__file__).parent / "format2-large"
"""Written by release 0.2.0 with its size threshold at 0, so that no result has tables. Each key is another design."""
LARGE_KEYS = ["plain", "paired", "unpaired", "soft", "mixed", "bytes", "levels", "derived"]


def assert_as_released(table, name, names=None):
    expected = pd.read_csv(FORMAT_1 / f"{name}.csv")
    if names:
        expected = expected.replace({column: names for column in expected if column.startswith("group")})
    pd.testing.assert_frame_equal(table, expected, check_dtype=False)


@pytest.fixture
def old():
    return md.read_h5mu(FORMAT_1 / "result.h5mu")


def test_format_1_opens_whole_and_is_stored_again(old, tmp_path):
    for _ in range(2):
        assert_as_released(rv.get.features(old), "features")
        for name in OLD_TABLES:
            assert_as_released(rv.get.table(old, name, modality="rna"), name)
        rv.tl.select(old)
        old = saved_and_read(old, tmp_path / "a.h5mu")
    assert old["rna"].uns["resvae"]["format_version"] == 3
    with pytest.raises(ValueError, match="ensemble again"):
        rv.tl.compare(old, "type0", "type1")


def test_format_1_follows_new_names(old):
    names = {"type0": "type1", "type1": "type0", "x": "a", "y": "b"}
    for adata in old.mod.values():
        adata.rename_categories("cell_type", ["type1", "type0"])
        adata.rename_categories("half", ["a", "b"])
    for _ in range(2):
        assert_as_released(rv.get.features(old), "features", names)
        for name in OLD_TABLES:
            assert_as_released(rv.get.table(old, name, modality="rna"), name, names)
        rv.tl.select(old)


def test_format_1_is_selected_again(old):
    rv.tl.select(old, cutoff=1, modality="atac")
    assert rv.get.features(old, modality="atac")["rank"].max() == 1
    assert set(list_table_names(old, "resvae")) >= set(OLD_TABLES[2:])
    assert "link_modalities" not in list_table_names(old, "resvae")
    rv.tl.select(old, cutoff=None, fdr=None)
    assert list_table_names(old, "resvae") == ["both"]


@pytest.fixture(scope="module")
def _large():
    return ad.read_h5ad(LARGE_FORMAT_2 / "result.h5ad")


@pytest.fixture
def large(_large):
    return pickle.loads(pickle.dumps(_large))


@pytest.mark.parametrize("key", LARGE_KEYS)
def test_large_format_2_gives_the_released_tables(large, key):
    released = pd.read_csv(LARGE_FORMAT_2 / "features.csv.gz").fillna({"within": "", "rival": ""}).query("key == @key")
    for (direction, within), table in released.groupby(["direction", "within"]):
        expected = table.drop(columns=["key", "direction", "within"]).dropna(axis=1, how="all").reset_index(drop=True)
        actual = everything(large, key=key, direction=direction, within=within or None)
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=1e-3, atol=1e-5)
        median = rv.get.weights(large, key=key, within=within or None).median("member").to_pandas().stack()
        np.testing.assert_allclose(
            median[zip(expected["group"], expected["feature"], strict=True)], expected["weight"], atol=1e-4
        )
    assert "consensus" not in large.uns[key]


def test_a_tool_stores_format_2_in_the_current_format(large, tmp_path):
    large.uns = {
        key: entry for key, entry in large.uns.items() if key.startswith(("plain", "paired", "derived", "resvae"))
    }
    readings = [{"key": "plain"}, {"key": "derived"}, {"key": "paired", "within": "T/NK"}]
    expected = [(everything(large, **options), rv.get.weights(large, **options)) for options in readings]
    rv.tl.select(large, key="plain")
    large = saved_and_read(large, tmp_path / "a.h5ad")
    for options, (table, weights) in zip(readings, expected, strict=True):
        assert large.uns[options["key"]]["format_version"] == 3
        pd.testing.assert_frame_equal(everything(large, **options), table)
        np.testing.assert_array_equal(rv.get.weights(large, **options), weights)
    released = pd.read_csv(LARGE_FORMAT_2 / "consistency.csv")
    pd.testing.assert_frame_equal(rv.get.table(large, "consistency", key="plain"), released, check_dtype=False)


def test_the_estimator_becomes_explicit(large):
    assert [config.estimator for config in read_result(large, "mixed").configs] == ["linear", "linear", "vae"]


def test_format_2_follows_renames_of_a_subset(large):
    expected, subset = sets(large, key="plain"), large[large.obs["cell_type"] != "B"].copy()
    subset.obs["cell_type"] = subset.obs["cell_type"].cat.rename_categories({"T/NK": "naïve", "naïve": "T/NK"})
    assert sets(subset, key="plain")["naïve"] == expected["T/NK"]


def test_format_2_ignores_cell_names_that_are_running_numbers(large):
    large = large[np.argsort(large.obs["cell_type"].cat.codes, kind="stable")].copy()
    stored = large.uns["plain"]["labels"]["0"]
    stored["witnesses"] = large.obs_names.get_indexer(stored["witnesses"]).astype(str).astype(object)
    large.obs_names = np.arange(large.n_obs).astype(str)
    expected, subset = sets(large, key="plain"), large[large.obs["cell_type"] == "B"].copy()
    subset.obs_names = np.arange(subset.n_obs).astype(str)
    assert sets(subset, key="plain") == expected


def test_concatenation_adds_no_samples_to_a_result_of_format_2(large):
    first, second = (ad.AnnData(obs=large.obs, uns={"resvae": large.uns[key]}) for key in ("plain", "unpaired"))
    merged = ad.concat([first, second], uns_merge="first", index_unique="-")
    pd.testing.assert_frame_equal(everything(merged), everything(first))
    with pytest.raises(ValueError, match="ensemble again"):
        everything(ad.concat([first, second], uns_merge="same", index_unique="-"))
