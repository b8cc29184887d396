"""The second stage: keeping values right in fp16, which is the only float that the HTP has."""

from qnnconv.graph import Graph
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.passes.fp16 import nearest, tails
from qnnconv.passes.fp16.fusion import unfuse_all, unfuse_deep_silus, unfuse_where_cheap
from qnnconv.passes.fp16.key_biases import centre_keys
from qnnconv.passes.fp16.widening import keep_within_range, widen_large_integers
from qnnconv.passes.plan import Care, Plan
from qnnconv.samples.samples import Samples


def make_fp16_safe(graph: Graph, plan: Plan, samples: Samples) -> None:
    """Rescale what would overflow, and unfuse activations that would be too coarse. Or refuse."""
    from qnnconv.passes.fp16.activation_error import refine_activations
    from qnnconv.passes.fp16.digits import keep_digits
    from qnnconv.passes.fp16.large_angles import reduce_large_angles

    assume_fp16_safe(graph, plan, samples)
    reduce_large_angles(graph, samples)
    keep_digits(graph, plan, samples)
    exact_outputs = keep_within_range(graph, plan, samples)
    if plan.stays_float(graph) and plan.care is Care.BY_SIMULATION:
        refine_activations(graph, plan, samples, exact_outputs)


def guess_fp16_safe(graph: Graph, plan: Plan, samples: Samples) -> None:
    """What the stage most likely comes to, found without running any samples."""
    assume_fp16_safe(graph, plan, samples)
    if plan.stays_float(graph) and plan.care is Care.BY_SIMULATION:
        unfuse_deep_silus(graph)


def assume_fp16_safe(graph: Graph, plan: Plan, samples: Samples) -> None:
    """The part of the stage that runs no samples. For most models the rest changes nothing."""
    if plan.stays_float(graph):
        centre_keys(graph, samples)
        rewrite(graph, Rules(nearest.rules, tails.rules), once=True)
        widen_large_integers(graph, samples)
        tails.keep_sigmoid_tails(graph)
    if plan.care is not Care.BY_SIMULATION:
        unfuse_all(graph, write_out=plan.care is Care.WRITTEN_OUT)
    elif plan.stays_float(graph):
        unfuse_where_cheap(graph)
