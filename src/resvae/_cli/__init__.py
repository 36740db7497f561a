"""The `resvae` command. Only the standard library is imported until the arguments have been validated."""

from __future__ import annotations

import gc
import logging
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from .arguments import build_parser

_INTERRUPTED_STATUS = 130  # the shell's status for Ctrl-C
_COLLECTION_THRESHOLD = 500_000  # allocations between garbage collections; the imports alone make about a million


def _print_message(kind: str, message: object) -> None:
    print(f"resvae: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


@contextmanager
def _interrupt_on_termination() -> Iterator[None]:
    """Clean up after `kill`, or at a scheduler's time limit, as after Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def _defer_garbage_collection() -> Iterator[None]:
    """Keep the collector from traversing the libraries' objects repeatedly while they are imported."""
    previous = gc.get_threshold()
    gc.set_threshold(_COLLECTION_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*previous)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    options = build_parser().parse_args(arguments)
    logger, handler = logging.getLogger("resvae"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("resvae: %(message)s"))
    logger.addHandler(handler)
    try:
        with _interrupt_on_termination(), _defer_garbage_collection(), warnings.catch_warnings():
            # Libraries' warnings are about code, which the user of a command cannot change.
            warnings.simplefilter("ignore")
            warnings.filterwarnings("default", category=UserWarning, module=r"(__main__|resvae\b.*)$")
            warnings.showwarning = lambda message, *_, **__: _print_message("warning", message)
            import_module(f"{__name__}.{options.command}").execute(options)
    except KeyboardInterrupt:
        _print_message("error", "interrupted")
        return _INTERRUPTED_STATUS
    except Exception as error:
        if getattr(options, "traceback", False):
            raise
        _print_message("error", str(error) or type(error).__name__)
        return 1
    finally:
        logger.removeHandler(handler)
    return 0
