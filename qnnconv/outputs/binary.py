"""One model, as one graph, in a context binary."""

import dataclasses
from collections import Counter
from pathlib import Path

from qnnconv import pipeline
from qnnconv.checking.layer_table import Layers
from qnnconv.checking.subject import Subject
from qnnconv.errors import Obstacle, UnsupportedModel
from qnnconv.files.staging import scratch_folder
from qnnconv.frontend.inference import diagnosed
from qnnconv.frontend.reader import Model
from qnnconv.graph import Graph
from qnnconv.graph.cost import floor_cycles
from qnnconv.options import Options
from qnnconv.outputs.profile import explain_cycles
from qnnconv.outputs.ranges import stated_ranges
from qnnconv.outputs.result import Result
from qnnconv.samples.arrays import Port
from qnnconv.sdk.toolchain import Toolchain
from qnnconv.search.planning import find_plan, stated_plan
from qnnconv.search.repair import build_checked


@diagnosed
def write_binary(model: Model, options: Options, toolchain: Toolchain, draft: Path) -> tuple[Result, Graph]:
    """Write `draft` and the side files that the options ask for. Also gives the graph that the SDK was sent."""
    graph, samples = pipeline.load(model, options)
    plan = find_plan(model, options, graph, samples, toolchain)
    subject = Subject.of_model(model, options, samples)
    binary, plan, (snr_db,), (tried,) = build_checked(
        [graph], [subject], plan, toolchain, draft, options.verify, estimate=options.estimate
    )
    (final,) = binary.graphs
    if options.tune:
        from qnnconv.search.tuning import write_tuning

        write_tuning(file := draft.with_suffix(".tuning.json"), plan.choices)
        final.notes.append(f"to reuse the choices, pass --tuning with {file.name}, which is beside the output")
    if options.dump_graph:
        from qnnconv.outputs.netron import dump_graph

        dump_graph(final, options.dump_graph)
    if options.save_encodings:
        from qnnconv.outputs.encodings import save_encodings

        save_encodings(model, options, plan, samples, Path(options.save_encodings))
    estimate = binary.estimates[final.name] or binary.nearest_estimates.get(final.name)
    profile = explain_cycles(final, estimate, plan, options, toolchain) if estimate else None
    result = Result(
        output=str(options.output),
        soc=plan.soc.name,
        sdk_version=binary.sdk_version,
        size_bytes=draft.stat().st_size,
        inputs=list(map(Port.of, final.inputs)),
        outputs=list(map(Port.of, final.outputs)),
        estimate=binary.estimates[final.name],
        nearest_estimate=binary.nearest_estimates.get(final.name),
        scratch_bytes=binary.scratch_bytes,
        ops=dict(Counter(tensor.op for tensor in final.order() if tensor.inputs)),
        rewrites=dict(final.rewrites),
        notes=final.notes,
        snr_db=snr_db,
        input_ranges=stated_ranges(final, plan, tried),
        floor_cycles=floor_cycles(final) if plan.soc.has_estimator and plan.soc.arch == 73 else None,
        profile=profile,
    )
    return result, final


@diagnosed
def find_obstacles(model: Model, options: Options) -> list[Obstacle]:
    """Every node that the stages refuse. Needs no SDK."""
    try:
        graph, samples = pipeline.load(model, options)
        pipeline.run_stages(graph, stated_plan(options), samples)
    except UnsupportedModel as error:
        return error.obstacles
    return []


@diagnosed
def compare_model(model: Model, options: Options, toolchain: Toolchain, repaired: bool = False) -> Layers:
    """Each layer's SNR in the binary that these options give, before any repair or once it is `repaired`."""
    from qnnconv.checking.layers import compare_layers

    options = dataclasses.replace(options, io_layout="model", io_type="model")
    graph, samples = pipeline.load(model, options)
    plan = find_plan(model, options, graph, samples, toolchain)
    subject = Subject.of_model(model, options, samples)
    if repaired:
        with scratch_folder() as folder:
            plan = build_checked([graph], [subject], plan, toolchain.quiet(), folder / "repaired.bin", True).plan
    return compare_layers(model, options, subject, plan, toolchain)
