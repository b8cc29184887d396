"""A barrier changes neither values nor encodings."""

import numpy as np
from support import assert_close, cpu_values, htp_values, make_model, normal


def test_a_barrier_keeps_quantized_values():
    nodes = """
        q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero) w = DequantizeLinear(codes, fine)
        c = Conv <pads=[3, 3]> (d, w) r = QuantizeLinear(c, step, zero) y = DequantizeLinear(r, step, zero)
    """
    feeds, codes = {"x": normal(1, 8, 16)}, np.int8(normal(8, 8, 7, scale=30))
    model = make_model(nodes, feeds, step=0.03, fine=0.004, zero=np.uint8(128), codes=codes)
    assert_close(htp_values(model, feeds, soc="QCS6490"), cpu_values(model, feeds), floor=0.03)  # one code
