import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import everything, run, sets, small, top, truth

import resvae as rv

KEY = {"key": "resvae_compare"}


@pytest.fixture(scope="module")
def with_cells():
    return run(small(label_sizes=(120, 100, 80, 60), n_markers=20, n_genes=400, mean_count=1), n_members=10)


@pytest.fixture
def stored(with_cells):
    """Only the stored result: no matrix and no cells."""
    return ad.AnnData(var=with_cells.var, uns=with_cells.copy().uns)


def test_a_pair_matches_a_new_run_on_its_cells(stored, with_cells):
    rv.tl.compare(stored, ["type1", "type2"])
    again = run(with_cells[with_cells.obs["cell_type"].isin(["type1", "type2"])].copy(), n_members=10)
    assert all(len(set(genes) & set(top(again, 20)[label])) >= 19 for label, genes in top(stored, 20, **KEY).items())
    actual, expected = (
        table.set_index(["group", "feature"])["log2fc"] for table in (everything(stored, **KEY), everything(again))
    )
    assert (actual - expected).abs().median() < 0.05


def test_comparing_all_labels_reproduces_the_run(stored):
    rv.tl.compare(stored, list(truth(stored)))
    pd.testing.assert_frame_equal(everything(stored, **KEY), everything(stored))


def test_a_reference_gets_no_row(stored):
    rv.tl.compare(stored, "type0", "type3")
    assert list(sets(stored, **KEY)) == ["type0"]
    assert set(top(stored, 15, direction="down", **KEY)["type0"]) <= truth(stored)["type3"]
    assert set(rv.get.features(stored, **KEY)["rival"]) == {"type3"}


@pytest.mark.parametrize("reference", [None, ["type2", "type3"], {"others": ["type2", "type3"]}])
def test_merged_groups(stored, reference):
    rv.tl.compare(stored, {"both": ["type0", "type1"]}, reference)
    found, planted = sets(stored, **KEY)["both"], truth(stored)["type0"] | truth(stored)["type1"]
    assert len(found & planted) >= 35
    assert len(found - planted) <= 2
    assert rv.get.weights(stored, **KEY).shape == (10, 1, 400)


def test_samples_and_levels_carry_over():
    adata = rv.datasets.donor_study(4)
    run(adata, within="condition", sample_key="donor")
    rv.tl.compare(adata, "type0", "type1")
    table = rv.get.features(adata, within="stim", **KEY)
    assert table["replicates"][0] == "donor: 4, paired"
    assert np.isin(table["feature"][:20], adata.var.query("marker_of == 'type0' or responds_in == 'type0'").index).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Type0"], "Did you mean 'type0'"),
        (["type0", ["type0", "type1"]], "more than one"),
        (["type0", "type0"], "no label"),
        ([[]], "empty"),
        ([{"all": ["type0", "type1", "type2", "type3"]}], "no label"),
    ],
)
def test_invalid_arguments_change_nothing(stored, arguments, message):
    with pytest.raises(ValueError, match=message):
        rv.tl.compare(stored, *arguments)
    assert list(stored.uns) == ["resvae"]
