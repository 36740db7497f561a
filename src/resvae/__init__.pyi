from . import datasets, get, io, model, pl, tl
from ._config import Config

__version__: str
__all__ = ["Config", "datasets", "get", "io", "model", "pl", "tl"]
