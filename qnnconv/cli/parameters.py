"""Options that several commands share. Each is named as its field of `Options`."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import click

from qnnconv.sdk.chips import DEFAULT_SOC

F = TypeVar("F", bound=Callable[..., Any])


def group(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def assignments(flag: str, field: str, metavar: str, parse: Callable[[str], Any], help: str) -> Callable[[F], F]:
    """A repeatable NAME=VALUE option, collected in a dict. The name ends at the last `=`."""

    def collect(_context: click.Context, _parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
        found = {}
        for text in given:
            name, _, value = text.rpartition("=")
            try:
                found[name] = parse(value)
            except ValueError:
                name = ""
            if not name:
                raise click.BadParameter(f"{text!r} is not like {metavar}")
        return found

    return click.option(flag, field, metavar=metavar, multiple=True, callback=collect, help=f"{help} Repeatable.")


def choice(flag: str, values: list[str], help: str) -> Callable[[F], F]:
    """The first value is the default."""
    kind = click.Choice(values, case_sensitive=False)
    return click.option(flag, type=kind, default=values[0], help=f"{help} Default: {values[0]}.")


def parse_shape(text: str) -> tuple[int, ...]:
    sizes = text.strip("[]() ").lower().replace("x", ",").removesuffix(",")
    return tuple(int(size) for size in sizes.split(",")) if sizes else ()


def _parse_constant(text: str) -> Any:
    if text.lower().endswith(".npy"):
        import numpy as np

        return np.load(text, allow_pickle=False)
    values = json.loads(f"[{text.lower()}]")
    return values[0] if len(values) == 1 else values


def _split_names(_context: click.Context, _parameter: click.Parameter, given: tuple[str, ...]) -> list[str]:
    return [name.strip() for text in given for name in text.split(",")]


sdk_options = group(
    click.option("--sdk", metavar="DIR", help="A QNN SDK to use. Default: QNN_SDK_ROOT, else the wheel's."),
    click.option("-v", "--verbose", count=True, help="Show the SDK's own log. Twice: also the graph after each stage."),
)
signature_options = group(
    assignments("--input-shape", "input_shapes", "NAME=1,3,224,224", parse_shape, "Fix an input's shape."),
    assignments("--dim", "dims", "NAME=SIZE", int, "Fix a named dimension in every input."),
    assignments(
        "--constant", "constants", "NAME=VALUE", _parse_constant, "Fix an input to numbers, or to an .npy file."
    ),
    click.option(
        "--outputs", metavar="NAME,...", multiple=True, callback=_split_names, help="Cut the graph at these tensors."
    ),
)
model_options = group(
    click.argument("model"),
    click.option(
        "--soc", default=DEFAULT_SOC, metavar="NAME", help=f"The chip, from `qnnconv socs`. Default: {DEFAULT_SOC}."
    ),
    signature_options,
    click.option(
        "--rounding",
        type=click.Choice(["even", "up", "away"]),
        default="even",
        help="Where ties go when constants are quantized. Default: even, as in ONNX.",
    ),
    click.option("--inputs", metavar="FILE.npz", help="Real inputs, for the range check and --verify."),
)
