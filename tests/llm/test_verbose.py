import re

import qnnconv
from qnnconv.pipeline import STAGES


def test_twice_verbose_lists_both_graphs_after_each_stage(exports, tmp_path, capsys):
    qnnconv.convert_llm(exports / "llama-genai", tmp_path, context=16, chunk=4, emulator=False, verbose=2)
    listed = set(re.findall(r"^--- graph '(\w+)' after (\w+)$", capsys.readouterr().err, re.M))
    assert listed == {(graph, stage.__name__) for graph in ("prefill", "decode") for stage in STAGES}
