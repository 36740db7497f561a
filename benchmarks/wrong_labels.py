"""Whether markers withstand wrong labels: the estimators side by side, on clean and on swapped labels."""

import numpy as np
import pandas as pd
from common import cleaned, parser, show

import resvae as rv

DATASETS = [
    "pbmc3k",
    "kang_ifnb",
    "pbmc_facs_zheng",
    "pancreas_baron_human",
    "multiome_snare_cortex:rna",
    "atac_bmmc_granja",
]
SWAPPED_FRACTION = 0.13
METHODS = {
    "linear": rv.Config.linear(),
    "untrained start": rv.Config(learning_rate=1e-12, max_epochs=1, steps_per_epoch=1),
    "default": rv.Config(),
}


def swap_labels(adata, seed):
    """Return a copy in which some cells have the label of a random cell of another type, marked in `is_swapped`."""
    rng, labels = np.random.default_rng(seed), adata.obs["cell_type"]
    codes = labels.cat.codes.to_numpy().copy()
    is_swapped = rng.random(len(codes)) < SWAPPED_FRACTION
    for code in np.unique(codes):
        cells = np.flatnonzero(is_swapped & (labels.cat.codes == code))
        codes[cells] = rng.choice(labels.cat.codes[labels.cat.codes != code], len(cells))
    swapped = adata.copy()
    swapped.obs["cell_type"] = pd.Categorical.from_codes(codes, labels.cat.categories)
    swapped.obs["is_swapped"] = is_swapped
    return swapped


def compute_table(adata, options):
    rv.tl.ensemble(adata, "cell_type", **options)
    return rv.get.features(adata, selected=False).set_index(["group", "feature"])


def compare_tables(clean, swapped):
    """Return the means over labels of what the clean top 20 and the clean set keep."""
    both = clean.join(swapped, rsuffix="_swapped")
    top, selected = both.query("rank <= 20").groupby("group"), both.query("selected").groupby("group")
    return {
        "fold change kept": (top["log2fc_decoded_swapped"].sum() / top["log2fc_decoded"].sum()).mean(),
        "top 20 kept": top["rank_swapped"].apply(lambda ranks: (ranks <= 20).mean()).mean(),
        "set kept": selected["selected_swapped"].mean().mean(),
    }


if __name__ == "__main__":
    rows = {}
    arguments = parser(__doc__, DATASETS)
    arguments.add_argument("--cells", action="store_true", help="test the cells, even where there are donors")
    arguments = arguments.parse_args()
    for name in arguments.data:
        adata = cleaned(name)
        swapped = swap_labels(adata, 0)
        for method, config in METHODS.items():
            options = {"config": config, "sample_key": None if arguments.cells else "auto"}
            rows[name, method] = compare_tables(compute_table(adata, options), compute_table(swapped, options))
    table = pd.DataFrame(rows).T
    show(table)
    show(table.groupby(level=1, sort=False).mean())
