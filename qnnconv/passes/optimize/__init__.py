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
    pools,
    rounding,
    strides,
    vectors,
    vocabulary,
)
from qnnconv.passes.optimize.short_images import pack_short_images
from qnnconv.passes.optimize.tokens import fold_tokens
from qnnconv.passes.plan import Plan
from qnnconv.samples.samples import Samples


def optimize(graph: Graph, plan: Plan, samples: Samples) -> None:
    choices, is_float = plan.choices, plan.stays_float(graph)
    tidy = Rules(movement.merges, movement.rules, algebra.rules, affine.rules, qdq.rules)
    channels_last = Rules(movement.merges, layout.rules)
    rewrite(graph, Rules(tidy, linear.rules, group_norms.rules))
    rewrite(graph, channels_last, once=True)
    rewrite(graph, Rules(tidy, linear.rules, linear.splits))
    if choices.split_heads:
        rewrite(graph, attention.rules, once=True)
        rewrite(graph, channels_last, once=True)
    rewrite(graph, rounding.corrections, once=True)
    rewrite(graph, Rules(tidy, convolutions.rules, pools.rules))
    if is_float:  # quantized, each op that these add would round its result to codes
        rewrite(graph, Rules(tidy, convolutions.float_rules, heads.rules if choices.keep_feature_maps else Rules()))
        if choices.pack_images:
            pack_short_images(graph)
            rewrite(graph, Rules(blocks.rules, strides.dilations))
    rewrite(graph, blocks.stems)
    rewrite(graph, Rules(tidy, blocks.finishing, convolutions.rules))
    fold_tokens(graph, choices, not is_float)
    if is_float:
        rewrite(graph, Rules(movement.rules, strides.rules, blocks.finishing))
        if choices.fill_tiles:
            rewrite(graph, vectors.rules, once=True)
    vocabulary.split_wide_products(graph, choices)
    rewrite(graph, Rules(tidy, vocabulary.rules))
    if is_float:
        early = planes.rules if choices.transpose_early else Rules()
        rewrite(graph, Rules(movement.merges, affine.finishing, early))
        rewrite(graph, convolutions.finishing, once=True)
    rewrite(graph, planes.finishing, once=True)
    rewrite(graph, Rules(movement.merges, movement.finishing))
    rewrite(graph, rounding.rules, once=True)
