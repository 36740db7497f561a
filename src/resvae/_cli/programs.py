"""`resvae programs`."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import resvae as rv

from .outputs import OutputDirectory

_KEY = "resvae_programs"


def execute(options: Namespace) -> None:
    """Find the programs of a file, and write their features and each cell's usage."""
    inputs = [path for path in (options.input, options.labels) if path is not None]
    directory = OutputDirectory(options.out, inputs, options.overwrite)
    with directory.open():
        from .exports import Export
        from .matrices import open_input
        from .study import build_arguments

        with open_input(options.input) as source:
            export = Export(source, options, _KEY)
            directory.check(export.list_file_names())
            n_programs: Any = "auto" if options.n_programs is None else options.n_programs
            arguments = build_arguments(source.data, options)
            rv.tl.find_programs(source.data, **arguments, n_programs=n_programs, key_added=_KEY)
            names = export.write_files(directory)
    print(f"Wrote {', '.join(names)} to {options.out}")
