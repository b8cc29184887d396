"""The last stage: each tensor takes the type that it has on the chip, which is integer codes, fp16 or int32."""

from qnnconv.graph import Graph
from qnnconv.passes.legalize.io import refuse_rank_5_integers
from qnnconv.passes.plan import Plan
from qnnconv.passes.storage.assign import assign_codes
from qnnconv.passes.storage.integer_only import refuse_float_arithmetic
from qnnconv.passes.storage.plain_types import assign_plain_types
from qnnconv.samples.samples import Samples


def assign_storage(graph: Graph, plan: Plan, samples: Samples) -> None:
    assign_codes(graph, plan.soc)
    assign_plain_types(graph)
    refuse_rank_5_integers(graph)
    refuse_float_arithmetic(graph, plan.soc)
