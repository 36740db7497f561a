"""`trend_key`: a numeric dose, age or score."""

import numpy as np
import pandas as pd
import pytest
from helpers import everything, run, saved_and_read, sets
from simulate_studies import IS_RESPONSIVE, RESPONSE_COUNT, build_obs, count_responsive, simulate_counts

import resvae as rv

AGES = np.array([21, 25, 33, 40, 47, 52, 64, 70, 75, 81])
SLOPE = 0.04  # log2 fold change per year


def build_age_obs(cell_count=60):
    return build_obs("a" * len(AGES), cell_count).assign(age=np.repeat(AGES, cell_count))


def assert_slope_found(adata, group, slope, **options):
    table = everything(adata, group=group, **options).set_index("feature").loc[adata.var_names]
    selected = rv.get.features(adata, group, direction="up" if slope > 0 else "down", **options)["feature"]
    true_count, false_count = count_responsive(selected)
    assert true_count >= 0.9 * RESPONSE_COUNT
    assert false_count <= 5
    assert table["log2fc"][IS_RESPONSIVE].median() == pytest.approx(slope, rel=0.15)
    assert table["log2fc"][~IS_RESPONSIVE].median() == pytest.approx(0, abs=0.12 * abs(slope))
    return table


@pytest.mark.parametrize("slope", [SLOPE, -SLOPE])
def test_slope_between_donors_is_per_unit(slope, tmp_path):
    obs = build_age_obs()
    adata = simulate_counts(obs, {"donor": 0.2}, slope * np.log(2) * (obs["age"] - 50))
    table = assert_slope_found(saved_and_read(run(adata, None, trend_key="age"), tmp_path / "a.h5ad"), "age", slope)
    assert list(sets(adata)) == ["age"]
    assert set(table["replicates"]) == {"donor: 10, unpaired"}
    unchanged = table[~IS_RESPONSIVE]
    assert (unchanged["log2fc"] / unchanged["log2fc_se"]).std() == pytest.approx(1, abs=0.25)


def test_unit_changes_only_the_effect_size():
    adata = simulate_counts(build_age_obs())
    adata.obs["months"] = pd.Categorical(12 * adata.obs["age"] + 3)
    years, months = (everything(run(adata, None, trend_key=key)) for key in ("age", "months"))
    np.testing.assert_allclose(months["pval"], years["pval"], rtol=1e-3)
    np.testing.assert_allclose(12 * months["log2fc"], years["log2fc"], atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_random_score_of_each_donor_selects_nothing(seed):
    obs = build_age_obs().assign(score=np.repeat(np.random.default_rng(seed).normal(size=len(AGES)), 60))
    table = everything(run(simulate_counts(obs, seed=seed), None, trend_key="score"))
    assert table["selected"].sum() <= 1
    assert 0.02 < (table["pval"] < 0.05).mean() < 0.08


@pytest.mark.parametrize(("sample_key", "expected"), [("auto", "donor: 4, paired"), (None, "none: cells were tested")])
@pytest.mark.parametrize("doses", ["0123", "03"])
def test_doses_within_donors(sample_key, expected, doses):
    obs = build_obs([doses] * 4, 30).assign(dose=lambda table: table["arm"].astype(float))
    adata = simulate_counts(obs, log_folds=0.5 * np.log(2) * obs["dose"])
    table = assert_slope_found(run(adata, None, trend_key="dose", sample_key=sample_key), "dose", 0.5)
    assert set(table["replicates"]) == {expected}


@pytest.mark.parametrize("groupby", [None, "sex"])
def test_trend_within_types_ignores_their_proportions(groupby):
    obs = build_age_obs(120)
    obs["type"] = np.where(np.random.default_rng(0).random(len(obs)) < obs["age"] / 100, "T", "B")
    obs["sex"] = np.where(obs["donor"].isin(["d0", "d3", "d4", "d7", "d8"]), "f", "m")
    log_folds = SLOPE * np.log(2) * (obs["age"] - 50) * (obs["type"] == "T")
    adata = run(simulate_counts(obs, {"donor": 0.15, "type": 0.7}, log_folds), groupby, trend_key="age", within="type")
    assert_slope_found(adata, "age", SLOPE, within="T")
    assert len(rv.get.features(adata, "age", within="B")) <= 2
    assert len(rv.get.features(adata, "age")) <= 5


def test_trend_is_adjusted_for_the_labels_of_groupby():
    obs = build_age_obs(120)
    obs["type"] = np.where(np.random.default_rng(0).random(len(obs)) < obs["age"] / 100, "T", "B")
    adata = simulate_counts(obs, {"donor": 0.1}, np.log(6) * (obs["type"] == "T"))
    assert len(sets(run(adata, None, trend_key="age"))["age"]) >= 0.8 * RESPONSE_COUNT
    selected = sets(run(adata, "type", trend_key="age"))
    assert len(selected["age"]) <= 2
    assert count_responsive(list(selected["T"])) == (RESPONSE_COUNT, 0)


def test_cells_without_a_value_are_left_out(caplog):
    adata = simulate_counts(build_age_obs().assign(age=lambda table: table["age"].where(table["donor"] != "d0")))
    assert everything(run(adata, None, trend_key="age"))["replicates"][0] == "donor: 9, unpaired"
    assert "60 cells have no" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trend_key": "donor"}, "trend_key='donor' must be numeric"),
        ({"trend_key": "constant"}, "trend_key='constant' needs at least two distinct"),
        ({"trend_key": "age", "batch_key": "age"}, "given twice"),
        ({"trend_key": "age", "batch_key": "months"}, "fully confounded"),
        ({"trend_key": "Age"}, "Did you mean 'age'"),
    ],
)
def test_invalid_trend_is_refused(options, message):
    obs = build_age_obs(10).assign(constant=1.0, months=lambda table: 12.5 * table["age"])
    with pytest.raises(ValueError, match=message):
        run(simulate_counts(obs), None, **options)
