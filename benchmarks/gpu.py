"""The GPU path: its times, and its sets beside the CPU's.

pytest tests/gpu && python benchmarks/gpu.py
"""

import numpy as np
import torch
from common import load, resampled, run_parts, seconds

import resvae as rv

OPTIONS = {"groupby": "cell_type", "sample_key": None}


def time_default(names):
    """Time the first call, which starts CUDA, and then 20 and 100 members on both devices."""
    adata = load(names[0])
    yield torch.cuda.get_device_name(), {"GPU": seconds(rv.tl.ensemble, adata, **OPTIONS, accelerator="gpu")}
    for member_count in (20, 100):
        times, sets = {}, []
        for device in ("gpu", "cpu"):
            times[device.upper()] = seconds(
                rv.tl.ensemble, adata, **OPTIONS, n_members=member_count, accelerator=device
            )
            sets.append({label: set(genes) for label, genes in rv.get.feature_sets(adata).items()})
        jaccard = [len(sets[0][label] & genes) / len(sets[0][label] | genes) for label, genes in sets[1].items()]
        yield f"{member_count} members", times | {"least Jaccard index of a set": np.min(jaccard)}


def time_programs(names):
    adata = resampled(load(names[0]), 1_000_000)
    time = seconds(rv.tl.find_programs, adata, "cell_type", accelerator="gpu")
    yield "1,000,000 cells", {"seconds": time, "programs": adata.obsm["resvae_programs"].shape[1]}


def time_paper(names):
    adata = load(names[0])
    time = seconds(rv.tl.ensemble, adata, **OPTIONS, config=rv.Config.paper(), accelerator="gpu")
    epochs = rv.get.weights(adata).sizes["member"], *np.percentile(count_epochs(adata), [0, 50, 100])
    yield (
        "Config.paper()",
        dict(zip(["seconds", "members", "least epochs", "median", "most"], [time, *epochs], strict=True)),
    )


def count_epochs(adata):
    from resvae._storage.results import read_result

    return read_result(adata, "resvae").members["n_epochs"]


if __name__ == "__main__":
    run_parts(__doc__, ["kang_full"], [time_default, time_programs, time_paper])
