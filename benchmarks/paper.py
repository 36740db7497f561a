"""How much faster than the plain baseline an epoch of `Config.paper()` is.

python benchmarks/paper.py [--data FILE#COLUMN ...] [--epochs 2] [--repeats 3]
"""

import joblib
import pandas as pd
from baseline import epoch_seconds
from common import load, parser, seconds, show

import resvae as rv


def member_epoch(adata, n_members, n_epochs):
    """Time an epoch with its validation, for each member, without what a call costs once."""

    def run(cells, max_epochs):
        config = rv.Config.paper(max_epochs=max_epochs)
        options = {"config": config, "n_members": n_members, "n_jobs": -1, "sample_key": None, "accelerator": "cpu"}
        return seconds(rv.tl.ensemble, cells, "cell_type", **options)

    run(adata[adata.obs.groupby("cell_type", observed=True).cumcount() < 5].copy(), 1)  # starts the workers
    return (run(adata, 1 + n_epochs) - run(adata, 1)) / n_epochs / n_members


def main():
    arguments = parser(__doc__, ["kang_ifnb"])
    arguments.add_argument("--epochs", type=int, default=2, help="how many epochs to time")
    arguments.add_argument("--repeats", type=int, default=3, help="how many timings to take the median of")
    options = arguments.parse_args()
    for name in options.data:
        adata = load(name)
        runs = [
            {
                "baseline": epoch_seconds(adata),
                "a member on each core": member_epoch(adata, joblib.cpu_count(), options.epochs),
                "one member alone": member_epoch(adata, 1, options.epochs),
            }
            for _ in range(options.repeats)
        ]
        times = pd.DataFrame(runs).median()
        show(pd.DataFrame({"seconds an epoch": times, "times as fast": times["baseline"] / times}).rename_axis(name))


if __name__ == "__main__":
    main()
