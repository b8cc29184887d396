from support import check_on_htp, normal


def test_conv_relu():
    check_on_htp("c = Conv<pads=[1,1,1,1]>(x, w)\ny = Relu(c)", {"x": normal(1, 3, 8, 8)}, w=normal(4, 3, 3, 3))
