"""A trajectory that forks."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import expit

from resvae._docs import document_parameters

from ._counts import draw_negative_binomial, generate_names

_STATES = ["sA", "sB", "sBmid", "sC", "sD", "sEndC", "sEndD"]
_PATHS = np.array([[0, 1, 2, 3, 5], [0, 1, 2, 4, 6]])  # the states at times 0 to 4, towards C and towards D
_FORK = 2
# Each module's branch, the times at which it switches on and off, and its transcription factors.
_MODULES = {
    "burn": ("trunk", -np.inf, 0.5, "Burn1 Burn2 Burn3 Burn4 B4 B5"),
    "early": ("trunk", 0.4, 1.5, "A1 A2 A3 A4"),
    "fork": ("trunk", 1.4, 2.5, "A5 A6 B1"),
    "both": ("both", 2.2, np.inf, "B8"),
    "towards_C": ("C", 2.4, np.inf, "B2 B6 B9 B10 B11"),
    "towards_D": ("D", 2.4, np.inf, "B3 B7 B12 B13 B14"),
    "end_C": ("C", 3.5, np.inf, "C1 C2 C3 C4 C5"),
    "end_D": ("D", 3.5, np.inf, "D1 D2 D3 D4 D5 D6"),
}
_SWITCH_TIME, _TARGET_LAG = 0.12, 0.1  # in pseudotime, of which a state lasts 1
_REPRESSED_PROPORTION, _FACTOR_FOLD = 0.3, 15  # chosen so that factors change more than their targets, at 3 to 8 fold


@document_parameters
def bifurcation(
    n_cells: int = 1500,
    *,
    n_targets: int = 500,
    n_housekeeping: int = 20,
    dispersion: float = 0.2,
    rng: int | np.random.Generator | None = 0,
) -> AnnData:
    """Simulate counts along a trajectory that forks, after the one in Ten et al. (2023).

    Cells go from `sA` through `sB` and `sBmid`, and then to `sC` and `sEndC` or to `sD` and `sEndD`. On the way 35
    transcription factors switch on and off in modules. Each target follows one of them with a lag, up or down.

    Parameters
    ----------
    n_cells
        The number of cells.
    n_targets, n_housekeeping
        The numbers of regulated and of unregulated genes.
    dispersion
        The variance of a count is `mean + dispersion * mean**2`.
    {rng}

    Returns
    -------
    Counts, with:

    `obs`
        `cell_type` (the nearest of the 7 states), `pseudotime` (0 to 4) and `branch` (`trunk`, `C` or `D`).
    `obsm["memberships"]`
        Each cell's proportions in the two states that it lies between.
    `var`
        `kind` (`tf`, `target` or `housekeeping`), `regulator`, its `module` and `branch` (`trunk`, `both`, `C` or `D`),
        and `fold`: the gene's mean with the regulator on over that with it off.

    Examples
    --------
    >>> import resvae as rv
    >>> rv.datasets.bifurcation(100).var["kind"].value_counts().to_dict()
    {'target': 500, 'tf': 35, 'housekeeping': 20}
    """
    if n_cells < 1 or min(n_targets, n_housekeeping) < 0 or dispersion <= 0:
        raise ValueError(
            f"{n_cells=} and {dispersion=} must be positive, and {n_targets=} and {n_housekeeping=} cannot be negative."
        )
    generator = np.random.default_rng(rng)
    # Cells linger in the first and last states.
    time, fate = np.clip(generator.uniform(-0.5, 4.5, n_cells), 0, 4), generator.integers(2, size=n_cells)
    memberships = np.zeros((n_cells, len(_STATES)), np.float32)
    np.put_along_axis(memberships, _PATHS[fate], np.maximum(1 - np.abs(time[:, None] - np.arange(5)), 0), axis=1)

    genes = _simulate_regulated_genes(n_targets, generator)
    since_on, until_off = time[:, None] - genes.pop("on").to_numpy(), genes.pop("off").to_numpy() - time[:, None]
    on_branch = genes["branch"].to_numpy(dtype=str) != np.array(["D", "C"])[fate, None]
    activity = expit(since_on / _SWITCH_TIME) * expit(until_off / _SWITCH_TIME) * on_branch
    regulated = generator.lognormal(np.log(0.5), 0.6, len(genes)) * (1 + (genes["fold"].to_numpy() - 1) * activity)
    # A repressed gene starts high.
    regulated /= np.minimum(genes["fold"].to_numpy(), 1)
    housekeeping_means = np.tile(generator.lognormal(np.log(4), 0.6, n_housekeeping), (n_cells, 1))
    means = np.hstack([regulated, housekeeping_means]) * generator.lognormal(0, 0.3, (n_cells, 1))

    var = genes.reindex(genes.index.append(generate_names("HK", n_housekeeping))).fillna(
        {"kind": "housekeeping", "fold": 1}
    )
    obs = pd.DataFrame(
        {
            "cell_type": pd.Categorical.from_codes(memberships.argmax(axis=1), _STATES),
            "pseudotime": time,
            "branch": pd.Categorical.from_codes(np.where(time > _FORK, fate + 1, 0), ["trunk", "C", "D"]),
        },
        generate_names("cell", n_cells),
    )
    return AnnData(
        draw_negative_binomial(means, dispersion, generator),
        obs=obs,
        var=var.astype(dict.fromkeys(["kind", "regulator", "module", "branch"], "category")),
        obsm={"memberships": pd.DataFrame(memberships, obs.index, _STATES)},
    )


def _simulate_regulated_genes(n_targets: int, generator: np.random.Generator) -> pd.DataFrame:
    rows = [
        (name, module, *switching) for module, (*switching, names) in _MODULES.items() for name in str(names).split()
    ]
    factors = pd.DataFrame(rows, [row[0] for row in rows], ["regulator", "module", "branch", "on", "off"])
    factors[["on", "off"]] += generator.uniform(-0.1, 0.1, (len(factors), 2))
    targets = factors.iloc[generator.permutation(n_targets) % len(factors)].set_axis(
        generate_names("Target", n_targets)
    )
    sign = np.where(generator.random(n_targets) < _REPRESSED_PROPORTION, -1, 1)
    targets = targets.assign(kind="target", fold=generator.uniform(3, 8, n_targets) ** sign)
    targets[["on", "off"]] += _TARGET_LAG
    return pd.concat([factors.assign(kind="tf", fold=float(_FACTOR_FOLD)), targets])
