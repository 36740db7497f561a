"""The linear estimator's output is pinned, so that no formula or constant changes unnoticed.

After a deliberate change, run this file as a script to write the tables again, and review their diff.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scanpy as sc

import resvae as rv

DIRECTORY = Path(__file__).parent
KEY_COLUMNS = ["level", "direction", "factor", "group", "feature"]
STATISTICS = ["log2fc", "log2fc_se", "log2fc_decoded", "pct_in", "pct_out", "log10_pval_adj"]
RANKS = [*range(1, 11), 15, 20, 30, 50, 80]


def simulate_batches():
    adata = rv.datasets.planted_markers((150, 90, 40, 8), n_genes=600, fold=2.5)
    rng = np.random.default_rng(0)
    adata.obs["run"], adata.obs["age"] = rng.choice(["r1", "r2", "r3"], adata.n_obs), rng.normal(size=adata.n_obs)
    return adata


STUDY = {"groupby": "condition", "within": "cell_type", "sample_key": "donor", "reference": "ctrl"}
CASES = {
    "pbmc68k": (sc.datasets.pbmc68k_reduced, {"groupby": "bulk_labels", "use_raw": True}),
    "krumsiek11": (sc.datasets.krumsiek11, {"groupby": "cell_type"}),
    "batches": (simulate_batches, {"groupby": "cell_type", "batch_key": ["run", "age"]}),
    "control": (
        lambda: rv.datasets.planted_markers((400, 400), n_genes=400, n_markers=40, fold=1.35, mean_count=3),
        {"groupby": "cell_type", "reference": "type0"},
    ),
    "peaks": (lambda: rv.datasets.multiome()["atac"].copy(), {"groupby": "cell_type"}),
    "soft_labels": (lambda: rv.datasets.bifurcation(600, n_targets=200), {"memberships": "memberships"}),
    "two_factors": (rv.datasets.donor_study, {"groupby": ["cell_type", "condition"], "sample_key": None}),
    "paired_donors": (rv.datasets.donor_study, STUDY),
    "separate_donors": (lambda: rv.datasets.donor_study(paired=False), STUDY),
}


def compute_table(name):
    load_data, options = CASES[name]
    adata = load_data()
    rv.tl.ensemble(adata, config=rv.Config.linear(), **options)
    levels = ["shared", *(adata.obs["cell_type"].cat.categories if "within" in options else [])]
    table = pd.concat(
        rv.get.features(adata, within=None if level == "shared" else level, direction=direction, selected=False).assign(
            level=level, direction=direction
        )
        for level in levels
        for direction in ("up", "down")
    )
    table["set_size"] = table.groupby(KEY_COLUMNS[:-1])["selected"].transform("sum")
    table["log10_pval_adj"] = np.log10(table["pval_adj"])
    values = ["rank", "selected", "set_size", "weight", "confidence", *STATISTICS]
    return table.set_index(KEY_COLUMNS)[values].astype({"selected": int})


@pytest.mark.filterwarnings("ignore:Observation names are not unique")
@pytest.mark.parametrize("name", CASES)
def test_output_matches_reference(name):
    expected = pd.read_csv(DIRECTORY / f"{name}.csv", index_col=KEY_COLUMNS)
    actual = compute_table(name).loc[expected.index]
    for column in STATISTICS:
        np.testing.assert_allclose(actual[column], expected[column], rtol=2e-3, atol=2e-3, err_msg=column)
    np.testing.assert_allclose(actual["weight"], expected["weight"], rtol=0.02, atol=2e-3)
    np.testing.assert_allclose(actual["confidence"], expected["confidence"], atol=0.101)
    np.testing.assert_allclose(actual["set_size"], expected["set_size"], atol=1)
    assert (actual["selected"] != expected["selected"]).sum() <= 1
    assert (actual["rank"] - expected["rank"]).abs().median() == 0


if __name__ == "__main__":
    for case in CASES:
        compute_table(case).query("rank in @RANKS").to_csv(DIRECTORY / f"{case}.csv", float_format="%.4g")
