"""`python -m qnnconv.passes.errata.catalogue > docs/reference/errata.md` writes the manual's page of errata."""

from qnnconv.graph.errata import ERRATA, TRIED_SDKS

_INTRODUCTION = f"""# Errata

<!-- Generated: python -m qnnconv.passes.errata.catalogue > docs/reference/errata.md -->

Qualcomm's SDK rejects these forms, or compiles them into a binary that is wrong, crashes or is needlessly slow.
qnnconv avoids them on every SDK and chip, and the report counts each by name among its rewrites. A `barrier` is a
`Max` that changes neither values nor encodings, and stops the SDK's compiler from joining its neighbors.

The faults were seen on the x86 emulator, and each was tried on SDK {" and ".join(TRIED_SDKS)}.
`tests/passes/errata/` runs each reproducer with its workaround on and off, so a new SDK shows which can go.
"""


def errata_page() -> str:
    tables: dict[str, str] = {}
    for name, (topic, text, seen) in ERRATA.items():
        workaround, fault = " ".join(text.split()).split(". ", 1)
        sdks = " and ".join(seen.sdks) or "Not recorded"
        where = f", for {seen.chip}" if seen.reproduces else "; not reproduced since"
        tables.setdefault(topic, f"\n## {topic}\n\n| Name | Fault | Workaround | Seen on |\n|---|---|---|---|\n")
        tables[topic] += f"| `{name}` | {fault} | `{workaround}` | {sdks}{where} |\n"
    return _INTRODUCTION + "".join(tables[topic] for topic in sorted(tables))


if __name__ == "__main__":
    print(errata_page(), end="")
