"""Errors and warnings that name the cause and the cure."""

from __future__ import annotations

import difflib
import importlib
import inspect
import warnings
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

_PACKAGE = str(Path(__file__).parent)


class UnknownNameError(KeyError, ValueError):
    """A column, layer, key, label or modality that does not exist."""

    def __str__(self) -> str:
        return str(self.args[0])


def format_names(names: Iterable[object], most: int = 12) -> str:
    """List names for a message."""
    shown = [repr(str(name)) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def build_unknown_name_error(what: str, name: object, choices: Iterable[object]) -> UnknownNameError:
    """Build the error for a name that is not among `choices`, suggesting the nearest."""
    known = list(dict.fromkeys(map(str, choices)))
    by_lower_case = {choice.lower(): choice for choice in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    hint = f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
    return UnknownNameError(f"There is no {what} {name!r}.{hint} Available: {format_names(known) or 'none'}.")


def check_choice(what: str, name: object, choices: Iterable[object]) -> None:
    """Raise unless `name` is among `choices`."""
    known = list(choices)
    if name not in known:
        raise build_unknown_name_error(what, name, known)


def warn(message: str) -> None:
    """Warn at the line of the user's code that called into the package."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a library that comes with an extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"This needs {module}. In the resvae checkout, run: pip install '.[{extra}]'") from error
