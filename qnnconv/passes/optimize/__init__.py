"""The third stage: the forms and layouts that the HTP runs fastest."""

from qnnconv.graph import Graph
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.passes.canonicalize import algebra, movement, qdq
from qnnconv.passes.optimize import (
    affine,
    attention,
    blocks,
    convolutions,
    group_norms,
    heads,
    layout,
    linear,
    planes,
    rounding,
    vectors,
    vocabulary,
)
from qnnconv.passes.optimize.short_images import pack_short_images
from qnnconv.passes.optimize.tokens import fold_tokens
from qnnconv.passes.plan import Plan
from qnnconv.samples.samples import Samples


def optimize(graph: Graph, plan: Plan, samples: Samples) -> None:
    integer = not plan.stays_float(graph)
    tidy = Rules(movement.merges, movement.rules, algebra.rules, affine.rules, qdq.rules)
    channels_last = Rules(movement.merges, layout.rules)
    rewrite(graph, Rules(tidy, linear.rules, group_norms.rules))
    rewrite(graph, channels_last, once=True)
    rewrite(graph, Rules(tidy, linear.rules, linear.splits))
    if plan.choices.split_heads:
        rewrite(graph, attention.rules, once=True)
        rewrite(graph, channels_last, once=True)
    rewrite(graph, rounding.corrections, once=True)
    rewrite(graph, Rules(tidy, convolutions.rules))
    if not integer:
        rewrite(graph, Rules(tidy, heads.rules, convolutions.float_rules))
        pack_short_images(graph)
        rewrite(graph, blocks.rules)
    rewrite(graph, blocks.stems)
    rewrite(graph, Rules(tidy, blocks.finishing, convolutions.rules))
    fold_tokens(graph, plan.choices, integer)
    if not integer:
        rewrite(graph, Rules(blocks.strides, blocks.finishing))
        rewrite(graph, vectors.rules, once=True)
    vocabulary.split_wide_products(graph, plan.choices)
    rewrite(graph, Rules(tidy, vocabulary.rules))
    if not integer:
        rewrite(graph, Rules(attention.finishing, affine.finishing, planes.rules))
    rewrite(graph, planes.finishing, once=True)
    rewrite(graph, Rules(movement.merges, movement.finishing))
    rewrite(graph, rounding.rules, once=True)
