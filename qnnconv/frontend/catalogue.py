"""The list of ops that users see. `python -m qnnconv.frontend.catalogue > docs/reference/ops.md` writes its page."""

from collections import defaultdict

from qnnconv.frontend.builder import builders
from qnnconv.frontend.reader import NEWEST_OPSET, OLDEST_OPSET
from qnnconv.frontend.standard import has_function
from qnnconv.frontend.unsupported import REASON_OF

EXPANDED = "Expanded as ONNX defines it, with the limits of the ops in that."

_PAGE = """\
# Ops

<!-- Generated: python -m qnnconv.frontend.catalogue > docs/reference/ops.md -->

Opsets {oldest} to {newest} are read. `qnnconv ops` prints this list with the ops of any
[builders that you install](../guides/writing-a-builder.md), and `qnnconv check model.onnx` lists every node of a
model that cannot be converted.

"Constant" means known when converting: an initializer, an input fixed with `--constant`, or anything computed from
those and from shapes. A model's own functions are expanded. A standard op that is not listed is still taken when all
its inputs are constant, unless it is random.

## Converted

| Op | Limits |
|---|---|
{converted}

## Left to the CPU

[`--cpu-fallback`](../guides/cpu-fallback.md) runs these in ONNX Runtime, beside the rest of the model on the HTP.

| Ops | Why |
|---|---|
{refused}
"""


def supported_ops() -> dict[str, str]:
    """Each op's limits, by its name with any domain before it."""
    from onnx import defs

    schemas = [schema for schema in defs.get_all_schemas() if schema.name not in REASON_OF]
    rows = {(schema.domain, schema.name): EXPANDED for schema in schemas if has_function(schema)}
    rows |= {key: (builder.__doc__ or "").strip().partition("\n")[0] for key, builder in builders().items()}
    public = sorted(key for key in rows if not key[0].startswith("_"))  # the quantizer has a domain of its own
    return {".".join(filter(None, key)): rows[key] for key in public}


def ops_page() -> str:
    from onnx import defs

    supported = supported_ops()
    refused = defaultdict[str, list[str]](list)
    for op in sorted({schema.name for schema in defs.get_all_schemas() if not schema.domain} - set(supported)):
        refused[REASON_OF.get(op, "it has no builder").capitalize().replace("htp", "HTP")].append(op)
    return _PAGE.format(
        oldest=OLDEST_OPSET,
        newest=NEWEST_OPSET,
        converted="\n".join(_row(op, limits) for op, limits in supported.items()),
        refused="\n".join(_row(", ".join(ops), f"{reason}.") for reason, ops in sorted(refused.items())),
    )


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    print(ops_page(), end="")
