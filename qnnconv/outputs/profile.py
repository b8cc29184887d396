"""Where a binary's estimated cycles go: on request, in an HTML report, and when there are far too many."""

from qnnconv import pipeline
from qnnconv.checking.excerpts import ops_of
from qnnconv.errors import SdkError
from qnnconv.frontend.inference import diagnosed
from qnnconv.frontend.reader import Model
from qnnconv.graph import Graph
from qnnconv.graph.cost import floor_cycles
from qnnconv.options import Options, wants_estimates
from qnnconv.passes.plan import Plan
from qnnconv.profiling.table import Profile
from qnnconv.sdk.chips import estimator_for, find_soc
from qnnconv.sdk.compiler import Estimate, compile_graphs
from qnnconv.sdk.toolchain import Toolchain
from qnnconv.search.planning import find_plan

# The floor leaves out elementwise work and partly filled tiles, so sound graphs take up to about ten times as long.
FAR_ABOVE_FLOOR = 20
MIN_EXCESS_CYCLES = 10_000_000  # a few milliseconds; fewer are not worth a profile
MAX_UNASKED_OPS = 4000  # profiling more can take minutes, so it waits for --estimate
LAYERS_NAMED = 3


@diagnosed
def profile_model(model: Model, options: Options, toolchain: Toolchain) -> Profile:
    """Of the binary that these options give before its check."""
    from qnnconv.profiling.attribution import profile_graph

    graph, samples = pipeline.load(model, options)
    plan = find_plan(model, options, graph, samples, toolchain)
    pipeline.run_stages(graph, plan, samples, toolchain)
    soc = estimator_for(plan.soc)
    estimate = compile_graphs([graph], soc, plan.choices.level, toolchain, None).estimates[graph.name]
    if estimate is None:
        raise SdkError(f"the SDK's estimator for {soc.name} gave no figure for this model")
    return profile_graph(graph, estimate, plan.choices.level, toolchain)


def explain_cycles(
    final: Graph, estimate: Estimate, plan: Plan, options: Options, toolchain: Toolchain
) -> Profile | None:
    """Gives a profile if the report or the figure calls for one. A figure far above its floor gets a note."""
    floor = max(floor_cycles(final) // find_soc(estimate.soc).most_speedup, 1)
    is_slow = estimate.cycles > max(FAR_ABOVE_FLOOR * floor, floor + MIN_EXCESS_CYCLES)
    profile, detail = None, "`qnnconv profile` names the layers that take them"
    is_affordable = options.estimate or len(ops_of(final)) <= MAX_UNASKED_OPS
    if (is_slow or options.reports_html) and wants_estimates(options.estimate, options.verify) and is_affordable:
        from qnnconv.profiling.attribution import profile_graph

        profile = profile_graph(final, estimate, plan.choices.level, toolchain)
        worst = [row for row in profile.costliest()[:LAYERS_NAMED] if row.cycles]
        named = ", ".join(f"{row.nodes[0]!r} ({row.op}, {row.cycles:,})" for row in worst)
        detail = f"The costliest layers are {named}. `qnnconv profile` lists them all" if worst else detail
    if is_slow:
        final.notes.append(f"the estimated cycles are {estimate.cycles / floor:,.0f} times their floor. {detail}")
    return profile
