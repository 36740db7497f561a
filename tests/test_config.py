import dataclasses
import subprocess
import sys

import numpy as np
import pytest

import resvae as rv


def test_paper_is_the_published_method_and_takes_overrides():
    paper = rv.Config.paper(alpha=2)
    assert (paper.encoder_widths, paper.decoder_widths, paper.batch_size) == ((512, 256), (256, 512), 32)
    assert (paper.alpha, paper.beta, paper.learning_rate, paper.eps, paper.contrast) == (2, 1, 1e-3, 1e-7, "zscore")


def test_is_frozen_and_holds_plain_values():
    config = rv.Config(encoder_widths=[np.int64(4)], alpha=np.float32(2))
    assert hash(config) == hash(rv.Config(encoder_widths=(4,), alpha=2))
    assert type(config.alpha) is float
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.alpha = 3


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("alpha", 0),
        ("beta", float("nan")),
        ("dropout", 1),
        ("activation", "gelu"),
        ("encoder_widths", 32),
        ("decoder_widths", (8, 0)),
        ("max_epochs", 2.5),
        ("max_epochs", None),
        ("holdout", 0.9),
        ("latent_offset", 0),
    ],
)
def test_bad_values_name_their_field(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        rv.Config(**{name: value})


def test_the_linear_estimator_imports_no_torch():
    code = (
        "import sys, resvae as rv; adata = rv.datasets.planted_markers((30, 30), n_genes=100);"
        "rv.tl.ensemble(adata, 'cell_type', config=rv.Config.linear()); rv.tl.select(adata); rv.tl.check_labels(adata);"
        "sys.exit('torch' in sys.modules or rv.get.features(adata).empty)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
