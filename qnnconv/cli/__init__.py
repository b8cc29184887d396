"""The command line: each command parses, calls and prints."""

import atexit
import contextlib
import gc
import importlib
import os
import signal
import sys
import threading
from typing import Any

import click

from qnnconv import __version__
from qnnconv.checking import REFERENCE_THREAD
from qnnconv.errors import QnnconvError, UsageError
from qnnconv.files.text import printable

# Each command's module. A module imports what is slow only when its command runs.
_MODULES = {
    "convert": "convert", "check": "convert", "run": "binaries", "inspect": "binaries", "socs": "lists", "ops": "lists",
    "compare": "compare", "profile": "profile", "batch": "batch", "hub": "hub", "combine": "combine", "llm": "llm",
    "generate": "llm",
}  # fmt: skip


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(importlib.import_module(f"qnnconv.cli.{_MODULES[cmd_name]}"), cmd_name)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        implied = args and args[0] not in (*_MODULES, "--help", "-h", "--version")
        return super().parse_args(ctx, ["convert", *args] if implied else args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (QnnconvError, OSError, MemoryError) as error:
            failure = click.ClickException(printable(str(error) or "out of memory"))
            failure.exit_code = 2 if isinstance(error, UsageError) else 1  # type: ignore[misc]
            raise failure from None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="qnnconv")
def commands() -> None:
    """Convert ONNX models to QNN context binaries for Qualcomm's Hexagon NPU.

    With no command it converts: qnnconv model.onnx -o model.bin
    """


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))  # so that drafts are removed
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # this process is ours alone
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # idle BLAS threads would spin beside the compiler
    gc.set_threshold(100_000)  # imports and graphs make many objects and little garbage
    atexit.register(gc.freeze)  # nor need they be searched on the way out
    try:
        commands(prog_name="qnnconv")
    except SystemExit as end:
        if any(thread.name == REFERENCE_THREAD for thread in threading.enumerate()):  # nobody wants its result now
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            os._exit(int(end.code or 0))
        raise
