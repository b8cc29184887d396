"""CPU time and memory of `qnnconv check` on ever longer chains: all of a conversion but the SDK's share.

usage: python benchmarks/scale.py [NODES...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
from onnx import helper


def chain(length: int) -> onnx.ModelProto:
    """t[n+1] = |t[n]| - t[n-1], in which no two nodes can be merged."""
    last, nodes = length // 2 + 1, []
    for n in range(1, last):
        nodes.append(helper.make_node("Abs", [f"t{n}"], [f"size{n}"]))
        nodes.append(helper.make_node("Sub", [f"size{n}", f"t{n - 1}"], [f"t{n + 1}"]))
    *inputs, output = (helper.make_tensor_value_info(f"t{n}", onnx.TensorProto.FLOAT, [1, 64]) for n in (0, 1, last))
    graph = helper.make_graph(nodes, "chain", inputs, [output])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def main() -> None:
    print("| Nodes | CPU seconds | Peak MB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for length in map(int, sys.argv[1:] or (2, 500, 5_000, 20_000)):
            onnx.save(chain(length), path := Path(folder, "chain.onnx"))
            # The child reads its own peak, because the one that `wait4` gives starts from this process's.
            report = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
            command = [sys.executable, "-c", f"{report}; import qnnconv.cli; qnnconv.cli.main()", "check", path]
            before = os.times()
            status = subprocess.run(command, check=True, capture_output=True, text=True).stdout
            seconds = sum(os.times()[2:4]) - sum(before[2:4])
            print(f"| {length:,} | {seconds:.2f} | {int(status.partition('VmHWM:')[2].split()[0]) // 1024} |")


if __name__ == "__main__":
    main()
