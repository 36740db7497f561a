import pytest
from helpers import small

import resvae as rv


@pytest.fixture(scope="session")
def trained():
    """A default model of the `adata` fixture. Tests must not train it further."""
    adata = small()
    rv.model.ResVAE.setup_anndata(adata, "cell_type")
    model = rv.model.ResVAE(adata)
    model.train(4, check_val_every_n_epoch=1)
    return model


@pytest.fixture
def build():
    def built(adata, config=None, labels_key="cell_type", **setup):
        rv.model.ResVAE.setup_anndata(adata, labels_key, **setup)
        return rv.model.ResVAE(adata, config)

    return built
