"""Results as lines for a terminal."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from qnnconv.outputs.result import InputRange, Result
from qnnconv.profiling.table import LayerCost, Profile
from qnnconv.samples.arrays import Port
from qnnconv.sdk.chips import SOCS
from qnnconv.sdk.compiler import Estimate
from qnnconv.sdk.nearest import NO_ESTIMATE

if TYPE_CHECKING:
    from qnnconv.sdk.runtime import BinaryInfo

MAX_PORTS_SHOWN = 12
PROFILE_HEADINGS = ("Cycles", "Share", "Floor", "Op", "Result", "Nodes")


def summary(result: Result) -> Iterator[str]:
    yield f"Wrote {result.output} ({size_text(result.size_bytes)}{', from the cache' if result.cached else ''})"
    yield row("SoC", result.soc)
    yield row("Runtime", f"the device needs QNN {result.sdk_version} or newer")
    yield from _ports("Input", result.inputs, MAX_PORTS_SHOWN)
    yield from _ports("Output", result.outputs, MAX_PORTS_SHOWN)
    yield from (row("Range", f"{name!r} {text}") for name, text in list(range_texts(result).items())[:MAX_PORTS_SHOWN])
    if estimate := result.estimate or result.nearest_estimate:
        yield row("Estimate", estimate_text(estimate) + stand_in_text(estimate, result.soc))
    elif offer := estimate_offer(result.soc, result.notes):
        yield row("Estimate", offer)
    yield from (row("SNR", f"{name!r} {ratio} dB") for name, ratio in result.snr_db.items())
    yield from (row("Note", note) for note in result.notes)


def contents(info: "BinaryInfo") -> Iterator[str]:
    yield row("Size", size_text(info.size_bytes))
    yield row("SoC", f"{' or '.join(info.soc_names) or 'unknown'} (model {info.soc_model})")
    yield row("Runtime", f"the device needs QNN {info.sdk_version} or newer")
    for graph in info.graphs:
        yield f"Graph {graph.name!r}"
        yield from _ports("Input", graph.inputs, len(graph.inputs))
        yield from _ports("Output", graph.outputs, len(graph.outputs))


def profile_lines(profile: Profile, count: int) -> Iterator[str]:
    layers = profile.costliest()
    table = [PROFILE_HEADINGS, *(profile_cells(layer, profile) for layer in layers[:count])]
    widths = [max(map(len, column)) for column in zip(*table)]
    for *cells, nodes in table:
        yield "  ".join([*(f"{cell:{side}{width}}" for cell, side, width in zip(cells, ">>><<", widths)), nodes])
    if rest := layers[count:]:
        yield f"and {len(rest)} more layers, with {sum(layer.cycles or 0 for layer in rest):,} cycles"
    yield ""
    yield from profile_remarks(profile)


def profile_cells(layer: LayerCost, profile: Profile) -> tuple[str, ...]:
    """Under `PROFILE_HEADINGS`."""
    figures = ("?", "") if layer.cycles is None else (f"{layer.cycles:,}", f"{layer.cycles / profile.cycles:.1%}")
    op = layer.op if layer.chip_op.startswith(layer.op) else f"{layer.op} as {layer.chip_op}"
    others = f" and {len(layer.nodes) - 1} more" if len(layer.nodes) > 1 else ""
    return *figures, f"{layer.floor_cycles:,}", op, "×".join(map(str, layer.shape)), f"{layer.nodes[0]!r}{others}"


def profile_remarks(profile: Profile) -> Iterator[str]:
    uncosted = f", leaving out {profile.uncosted_ops} ops with no known cost" if profile.uncosted_ops else ""
    whole = f"The estimate for {profile.soc} is {profile.cycles:,} cycles{uncosted}"
    yield f"{whole}, and its floor is {profile.floor_cycles:,}."
    share = profile.attributed_cycles / profile.cycles
    yield f"Each layer is compiled with only its neighbours, and the rows add up to {share:.0%} of the estimate."
    if unknown := sum(layer.cycles is None for layer in profile.layers):
        yield f"The SDK cannot compile {unknown} of the layers apart from the rest."


def range_texts(result: Result) -> dict[str, str]:
    return {name: "; ".join(_range_facts(known)) for name, known in result.input_ranges.items()}


def _range_facts(known: InputRange) -> Iterator[str]:
    if known.checked:
        room = f", with {known.headroom:g} times headroom in fp16" if known.headroom else ""
        yield f"checked from {_number(known.checked[0])} to {_number(known.checked[1])}{room}"
    else:
        yield "not checked"
    if known.proven:
        yield f"nothing overflows up to a magnitude of {_number(known.proven)}"
    if known.proven_integers and known.proven_integers != known.proven:
        yield f"integer arithmetic fits int32 up to a magnitude of {known.proven_integers}"
    if known.least is not None and -known.least == known.greatest:
        yield f"misread beyond a magnitude of {_number(known.greatest)}"
    elif sides := [
        f"{side} {_number(end)}" for side, end in (("below", known.least), ("above", known.greatest)) if end
    ]:
        yield f"misread {' or '.join(sides)}"


def _number(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e10 else f"{value:.4g}"


def estimate_text(estimate: Estimate) -> str:
    uncosted = f", leaving out {estimate.uncosted_ops} ops with no known cost" if estimate.uncosted_ops else ""
    return f"{estimate.microseconds / 1000:.3f} ms, {estimate.cycles:,} cycles{uncosted}"


def stand_in_text(estimate: Estimate, soc: str) -> str:
    """What follows a figure that is for another chip than `soc`."""
    return "" if estimate.soc == soc else f", on {estimate.soc} (the nearest chip to {soc} that has an estimator)"


def estimate_offer(soc: str, notes: Sequence[str]) -> str | None:
    """For a result that has no time: how to get one, unless that has been tried."""
    if any(NO_ESTIMATE in note for note in notes) or any(each.name == soc and each.has_estimator for each in SOCS):
        return None
    return f"none, as {soc} has no estimator. --estimate gives the nearest chip's, by a second compile"


def size_text(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def row(label: str, text: str) -> str:
    return f"  {label:9}{text}"


def _ports(label: str, ports: Sequence[Port], limit: int) -> Iterator[str]:
    for port in ports[:limit]:
        yield row(label, str(port) + (f", scale {port.scale:.6g}, offset {port.offset}" if port.scale else ""))
    if len(ports) > limit:
        yield row(label, f"and {len(ports) - limit} more")
