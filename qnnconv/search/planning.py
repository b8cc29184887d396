"""From a user's options to the plan that a binary is built by."""

from dataclasses import replace

from qnnconv.frontend.reader import Model
from qnnconv.graph import Graph
from qnnconv.options import Options
from qnnconv.passes.plan import Plan
from qnnconv.samples.samples import Samples
from qnnconv.sdk.toolchain import Toolchain


def stated_plan(options: Options) -> Plan:
    """What the options and a tuning file say, with no search."""
    options.require_consistent_quantizing()
    plan = Plan.from_options(options)
    if options.tuning is None:
        return plan
    from qnnconv.search.tuning import read_tuning

    return replace(plan, choices=read_tuning(options.tuning))


def find_plan(model: Model, options: Options, graph: Graph, samples: Samples, toolchain: Toolchain) -> Plan:
    """The stated plan after the searches that the options ask for. Their outcome is noted on the graph."""
    plan = stated_plan(options)
    if options.precision == "auto":
        from qnnconv.checking.subject import Subject
        from qnnconv.search.precision import choose_precision, describe

        plan = choose_precision(graph, plan, Subject.of_model(model, options, samples), toolchain)
        graph.notes.append(f"--precision auto chose {describe(plan)}")
    if options.tune:
        from qnnconv.search.tuning import tune

        plan = tune(graph, plan, samples, toolchain, options.tune_seconds)
    return plan
