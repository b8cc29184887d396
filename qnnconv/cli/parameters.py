"""Options that several commands share. Each is named as its field of `Options`."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from qnnconv.options import CHOICES
from qnnconv.sdk.chips import DEFAULT_SOC

F = TypeVar("F", bound=Callable[..., Any])


def group(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _assignments(flag: str, field: str, metavar: str, parse: Callable[[str], Any], help: str) -> Callable[[F], F]:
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


def choice(flag: str, help: str, values: Sequence[str] = ()) -> Callable[[F], F]:
    """The first value is the default. Unless they are given, the values are those of the field of `Options`."""
    values = values or CHOICES[flag.removeprefix("--").replace("-", "_")]
    kind = click.Choice(values, case_sensitive=False)
    return click.option(flag, type=kind, default=values[0], help=f"{help} Default: {values[0]}.")


def switch_off(field: str, help: str) -> Callable[[F], F]:
    return click.option(f"--no-{field}", field, flag_value=False, default=True, help=help)


def _parse_shape(text: str) -> tuple[int, ...]:
    sizes = text.strip("[]() ").lower().replace("x", ",").removesuffix(",")
    return tuple(int(size) for size in sizes.split(",")) if sizes else ()


def _parse_range(text: str) -> tuple[float, float]:
    low, high = text.strip("[]() ").split(",")
    return float(low), float(high)


def _parse_constant(text: str) -> Any:
    if text.lower().endswith(".npy"):
        from qnnconv.samples.arrays import map_array

        return map_array(text)
    values = json.loads(f"[{text.lower()}]")
    return values[0] if len(values) == 1 else values


def _split_names(_context: click.Context, _parameter: click.Parameter, given: tuple[str, ...]) -> list[str]:
    return [name.strip() for text in given for name in text.split(",")]


soc = click.option("--soc", default=DEFAULT_SOC, show_default=True, metavar="NAME", help="A chip from `qnnconv socs`.")
sdk = click.option("--sdk", metavar="DIR", help="A QNN SDK to use. Default: QNN_SDK_ROOT, else the wheel's.")
graph = click.option("--graph", metavar="NAME", help="Which graph, if the binary has several.")
min_snr = click.option("--min-snr", type=float, metavar="DB", help="Fail if an output's SNR is lower. Default: 30.")
calibration = click.option("--calibration", metavar="PATH", help="Real inputs: .npz, .npy, folder or input_list.txt.")
input_range = _assignments("--input-range", "input_ranges", "NAME=LOW,HIGH", _parse_range, "The values of an input.")
tuning = click.option("--tuning", metavar="FILE.json", help="Reuse the choices that --tune saved.")
no_cache = switch_off("cache", "Neither read nor write the cache.")
no_emulator = switch_off("emulator", "Write only what a device needs, in half the time.")

check_options = group(
    click.option(
        "--verify/--no-verify",
        default=None,
        help="Run the whole binary on the emulator, however long that takes, or none of it. Default: up to a minute.",
    ),
    min_snr,
)
estimate = click.option(
    "--estimate/--no-estimate",
    default=None,
    help="Compile more to give a time where the chip has no estimator, and to profile. Default: unless --no-verify.",
)
io_options = group(
    choice("--io-layout", "nhwc makes inputs and outputs of rank 4 channels-last."),
    choice("--io-type", "The type of the inputs and outputs that are floats."),
)
sdk_options = group(
    sdk,
    click.option("-v", "--verbose", count=True, help="Show the SDK's own log. Twice: also the graph after each stage."),
)
signature_options = group(
    _assignments("--input-shape", "input_shapes", "NAME=1,3,224,224", _parse_shape, "Fix an input's shape."),
    _assignments("--dim", "dims", "NAME=SIZE", int, "Fix a named dimension in every input."),
    _assignments("--constant", "constants", "NAME=VALUE", _parse_constant, "Fix an input to numbers or an .npy file."),
    click.option("--outputs", metavar="NAME,...", multiple=True, callback=_split_names, help="Cut the graph here."),
)
model_options = group(
    click.argument("model"),
    soc,
    signature_options,
    choice("--rounding", "Where ties go when constants are quantized. ONNX's rule is even."),
    click.option("--inputs", metavar="PATH", help="Real inputs to check the binary on, in any form of --calibration."),
    input_range,
    choice("--precision", "Bits of weights and activations. auto: the fastest mix that reaches --min-snr."),
    calibration,
    choice("--calibration-method", "How 8-bit ranges are chosen. auto: whichever simulates best."),
    click.option("--encodings", metavar="FILE", help="Quantize by the scales in AIMET's JSON."),
    click.option("--save-encodings", metavar="FILE", help="Write the scales as AIMET's JSON."),
)
