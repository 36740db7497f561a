"""A single model's likelihood of held-out counts, beside the label means and scVI's."""

import numpy as np
import scvi
from common import cleaned, run_parts
from scipy import stats

import resvae as rv

HELD_OUT_FRACTION = 0.2  # of each count, by binomial thinning, so that a model may use a cell's other counts
SCVI_EPOCHS = 60


def compute_rates(adata):
    """Yield each method's proportions for every cell."""
    labels = adata.obs["cell_type"].cat.codes.to_numpy()
    sums = np.eye(labels.max() + 1)[labels].T @ adata.X
    sums += 2e4 * sums.sum(axis=0) / sums.sum()  # shrinks small labels toward all cells
    yield "label means", (sums / sums.sum(axis=1, keepdims=True))[labels]
    rv.model.ResVAE.setup_anndata(adata, "cell_type")
    model = rv.model.ResVAE(adata)
    model.train(enable_progress_bar=False)
    yield "ResVAE", model.get_normalized_expression(return_numpy=True)
    scvi.model.SCVI.setup_anndata(adata)
    model = scvi.model.SCVI(adata, gene_likelihood="nb")
    model.train(SCVI_EPOCHS, plan_kwargs={"n_epochs_kl_warmup": SCVI_EPOCHS}, enable_progress_bar=False)
    yield "scVI", model.get_normalized_expression(return_numpy=True, n_samples=5)


def held_out_likelihood(names):
    for name in names:
        adata = cleaned(name)
        held_out = adata.X.copy()
        held_out.data = np.random.default_rng(0).binomial(held_out.data.astype(int), HELD_OUT_FRACTION)
        adata.X = (adata.X - held_out).astype(np.float32)
        is_detected = np.ravel(adata.X.sum(axis=0)) > 0
        adata, held_out = adata[:, is_detected].copy(), held_out[:, is_detected].tocoo()
        for method, rates in compute_rates(adata):
            figures = {
                "log-likelihood of a count": np.average(
                    np.log(rates[held_out.row, held_out.col]), weights=held_out.data
                )
            }
            if "CD8 T" in adata.obs["cell_type"].cat.categories and method != "label means":
                pair = rates[adata.obs["cell_type"] == "CD8 T"][:, adata.var_names.get_indexer(["GZMK", "GZMH"])]
                figures["GZMK with GZMH in CD8 T"] = stats.spearmanr(pair).statistic
            print(name, method, figures, flush=True)
            yield f"{name}, {method}", figures


if __name__ == "__main__":
    run_parts(__doc__, ["pbmc3k"], [held_out_likelihood])
