"""The second stage: keeping values right in fp16, which is the only float that the HTP has."""

from qnnconv.graph import Graph
from qnnconv.passes.fp16.fusion import unfuse_where_cheap
from qnnconv.passes.plan import Plan
from qnnconv.samples.samples import Samples


def make_fp16_safe(graph: Graph, plan: Plan, samples: Samples) -> None:
    """Rescale what would overflow, and unfuse activations that would be too coarse. Or refuse."""
    from qnnconv.passes.fp16.activation_error import refine_activations
    from qnnconv.passes.fp16.overflow import prevent_overflow

    assume_fp16_safe(graph, plan, samples)
    exact_outputs = prevent_overflow(graph, samples)
    if plan.stays_float(graph):
        refine_activations(graph, plan, samples, exact_outputs)


def assume_fp16_safe(graph: Graph, plan: Plan, samples: Samples) -> None:
    """The part of the stage that runs no samples. For most models the rest changes nothing."""
    if plan.stays_float(graph):
        unfuse_where_cheap(graph)
