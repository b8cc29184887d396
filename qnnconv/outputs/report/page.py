"""A result as one HTML page that loads nothing. It is built as a tree, so no name can become markup."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from qnnconv import __version__
from qnnconv.checking.layer_table import Layers
from qnnconv.files.text import printable
from qnnconv.outputs.report.terminal import (
    PROFILE_HEADINGS,
    estimate_offer,
    estimate_text,
    profile_cells,
    profile_remarks,
    range_texts,
    size_text,
    stand_in_text,
)
from qnnconv.outputs.result import Result
from qnnconv.profiling.table import Profile
from qnnconv.samples.arrays import Port
from qnnconv.samples.snr import EXACT

Child = Element | str
_FULL_BAR_DB = 80
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def as_html(result: Result) -> str:
    facts = f"{size_text(result.size_bytes)}. The device needs QNN {result.sdk_version} or newer."
    return _page(f"{Path(result.output).name} for {result.soc}", facts, _sections(result))


def profile_as_html(profile: Profile, model_name: str) -> str:
    facts = "Qualcomm's estimates, not times measured on a device."
    return _page(f"{model_name} on {profile.soc}", facts, [_profile(profile)])


def _page(title: str, facts: str, parts: Iterable[Sequence[Child]]) -> str:
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", **{"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("meta", name="generator", content=f"qnnconv {__version__}"),
        _tag("title", title),
        _tag("style", Path(__file__).with_name("page.css").read_text(encoding="utf-8")),
    )
    sections = (_tag("section", _tag("h2", heading), *body) for heading, *body in parts)
    body = _tag("body", _tag("h1", title), _tag("p", facts), *sections)
    return f"<!doctype html>\n{tostring(_tag('html', head, body, lang='en'), 'unicode', method='html')}\n"


def _sections(result: Result) -> Iterator[Sequence[Child]]:
    """Each is a heading and what goes under it."""
    ports = [_port("Input", port, {}) for port in result.inputs]
    ports += [_port("Output", port, result.snr_db) for port in result.outputs]
    yield "Inputs and outputs", _table(["Role", "Name", "Type", "Shape", "Encoding", "SNR"], ports)
    ranges: list[list[Child]] = [[_tag("code", name), text] for name, text in range_texts(result).items()]
    if ranges:
        yield "Input ranges", _table(["Input", "What is known"], ranges)
    if result.notes:
        yield "Notes", _tag("ul", *(_tag("li", note) for note in result.notes))
    yield from _estimates(result)
    if result.profile:
        yield _profile(result.profile)
    if result.layers:
        yield _layers(result.layers)
    yield "Ops by kind", _counts("Op", result.ops)
    yield "Rewrites applied", _counts("Rewrite", result.rewrites) if result.rewrites else _tag("p", "None.")


def _estimates(result: Result) -> Iterator[Sequence[Child]]:
    if (estimate := result.estimate or result.nearest_estimate) is None:
        offer = estimate_offer(result.soc, result.notes)
        yield "Estimated time", _tag("p", f"There is {offer}." if offer else "The SDK gave none.")
        return
    cycles = {"Estimate": estimate.cycles}
    remark = f"Qualcomm's estimate is {estimate_text(estimate)}{stand_in_text(estimate, result.soc)}."
    if floor := result.floor_cycles:
        cycles["Floor"] = floor
        remark += f" That is {estimate.cycles / floor:.1f} times the floor that arithmetic and memory traffic set."
        remark += " An estimate below the floor has left work out." if estimate.cycles < floor else ""
    yield "Estimated time", _tag("p", remark), _chart("Figure", "Cycles", cycles)
    traffic = {
        "Inputs and weights read": estimate.read_bytes,
        "Outputs written": estimate.written_bytes,
        "Intermediate values spilled": estimate.spill_bytes,
        "Spilled values read back": estimate.fill_bytes,
    }
    whose = "the NPU" if result.estimate else f"{estimate.soc}'s NPU"
    yield "Estimated memory traffic", _chart(f"Between {whose} and DDR", "Bytes", traffic)


def _profile(profile: Profile) -> Sequence[Child]:
    layers = profile.costliest()
    largest = max([1, *(row.cycles or 0 for row in layers)])
    rows: list[list[Child]] = []
    for row in layers:
        *cells, _ = profile_cells(row, profile)
        rows.append([_tag("code", ", ".join(row.nodes)), *cells, _bar((row.cycles or 0) / largest)])
    remark = _tag("p", " ".join(profile_remarks(profile)))
    return "Estimated cycles by layer", remark, _table([PROFILE_HEADINGS[-1], *PROFILE_HEADINGS[:-1], ""], rows)


def _layers(layers: Layers) -> Sequence[Child]:
    remark = f"The emulator against ONNX Runtime, on {'made-up' if layers.made_up else 'the given'} inputs."
    if first := layers.first_loss:
        remark += f" The first tensor below {layers.min_snr:g} dB is {first.name!r}."
    rows: list[list[Child]] = []
    for row in layers.rows:
        ratio = "exact" if row.snr_db >= EXACT else f"{row.snr_db} dB"
        bar = _bar(row.snr_db / _FULL_BAR_DB)
        bar.set("class", "low" if row.snr_db < layers.min_snr else "fine")
        rows.append([_tag("code", row.name), row.op, f"{row.peak:.3g}", ratio, bar])
    return "Accuracy by layer", _tag("p", remark), _table(["Tensor", "Op", "Peak", "SNR", ""], rows)


def _port(role: str, port: Port, snr_db: Mapping[str, float]) -> list[Child]:
    encoding = f"scale {port.scale:.6g}, offset {port.offset}" if port.scale else ""
    ratio = f"{snr_db[port.name]} dB" if port.name in snr_db else ""
    return [role, _tag("code", port.name), str(port.dtype), " × ".join(map(str, port.shape)), encoding, ratio]


def _counts(subject: str, counts: Mapping[str, int]) -> Element:
    return _chart(subject, "Count", dict(sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))))


def _chart(subject: str, unit: str, values: Mapping[str, int]) -> Element:
    largest = max([1, *values.values()])
    return _table([subject, unit, ""], [[name, f"{value:,}", _bar(value / largest)] for name, value in values.items()])


def _bar(share: float) -> Element:
    return _tag("div", style=f"width: {min(max(share, 0), 1):.1%}")


def _table(headings: Sequence[str], rows: Sequence[Sequence[Child]]) -> Element:
    """Without the columns that are empty. A column with no heading holds bars."""
    shown = [at for at in range(len(headings)) if any(row[at] != "" for row in rows)]
    head = _tag("thead", _tag("tr", *(_tag("th", headings[at], scope="col") for at in shown)))
    body = _tag("tbody", *(_tag("tr", *(_tag("td", row[at]) for at in shown)) for row in rows))
    return _tag("table", head, body, **({} if headings[-1] else {"class": "bars"}))


def _tag(tag: str, /, *children: Child, **attributes: str) -> Element:
    element = Element(tag, attributes)
    element.text = printable("".join(child for child in children if isinstance(child, str)))
    element.extend(child for child in children if isinstance(child, Element))
    return element
