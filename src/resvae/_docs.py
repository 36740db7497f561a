"""Parameters that many functions share, documented once."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable
from typing import Any

_PARAMETERS = {
    "data": "An AnnData or a MuData on which :func:`resvae.tl.ensemble` has run.",
    "group": "A label or several. `None` takes all.",
    "groups": "A label or several. `None` takes all.",
    "factor": "Only the labels of this factor. It is needed for a label that two factors share.",
    "within": "After a run with `within`: the level whose response to read. `None` reads the shared response.",
    "direction": '`"up"` takes the enriched features, and `"down"` the depleted ones.',
    "modality": "For a MuData: the modality. It is needed only where several would fit.",
    "key": "The `key_added` of the run, or of :func:`resvae.tl.compare` or :func:`resvae.tl.hierarchy`.",
    "layer": "Read this layer and not `X`.",
    "use_raw": "Read `.raw`. `None` does so only if `X` cannot be traced to counts.",
    "rng": "The seed.",
    "path": "The file to write. It is replaced only once it is complete.",
    "name": "The `key_added` of the tool whose table to draw.",
    "n_features": "How many of each label's best features to show. `None` shows about 48 in all.",
    "features": "Show these instead: a list, or a dict of lists, which makes named blocks.",
    "selected": "`False` takes each label's best ranked features, whether they are selected or not.",
    "overlap": "The `key_added` of a :func:`resvae.tl.overlap` with other results: show the labels' sets in each.",
    "cmap": "A matplotlib colour map.",
    "ax": "Draw here and not in a new figure.",
    "show": "Whether to show the figure. `None` follows `sc.settings.autoshow`.",
}
_PLACEHOLDER = re.compile(r"^( *)\{(\w+(?:, \w+)*)\}$", re.MULTILINE)


def document_parameters[Function: Callable[..., Any]](function: Function) -> Function:
    """Replace each docstring line such as `{factor, modality, key}` with the entries of those parameters."""

    def entries(match: re.Match[str]) -> str:
        lines = (f"{name}\n    {_PARAMETERS[name]}" for name in match[2].split(", "))
        return textwrap.indent("\n".join(lines), match[1])

    function.__doc__ = _PLACEHOLDER.sub(entries, function.__doc__ or "")
    return function
