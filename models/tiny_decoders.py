"""Make tests/llm/exports/FAMILY.tar.xz: tiny random decoders, as Optimum and ONNX Runtime GenAI export them.

The two exporters need different versions of Transformers, so each has an environment of its own:

    python -m venv optimum && python -m venv genai
    optimum/bin/pip install optimum-onnx==0.1.0 torch==2.13.0 transformers==4.57.6 onnxruntime==1.32.0
    genai/bin/pip install onnxruntime-genai==0.18.0 torch==2.13.0 transformers==5.27.1 onnx==1.24.0 onnx-ir==1.2.0
    optimum/bin/python models/tiny_decoders.py --genai genai/bin/python tests/llm/exports

GenAI has no builder for GPT-2.
"""

import argparse
import os
import subprocess
import tarfile
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for the exporters too

import tokenizers
import torch
import transformers

SPECIAL = ["<|end|>", "<|user|>", "<|assistant|>"]
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
COMMON = {"vocab_size": 256 + len(SPECIAL), "bos_token_id": 0, "eos_token_id": 0, "max_position_embeddings": 128}
ROTARY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4}
CONFIGS = {
    "llama": transformers.LlamaConfig(num_key_value_heads=2, tie_word_embeddings=True, **ROTARY, **COMMON),
    "qwen2": transformers.Qwen2Config(num_key_value_heads=1, **ROTARY, **COMMON),
    "gpt2": transformers.GPT2Config(n_embd=64, n_inner=96, n_layer=3, n_head=2, **COMMON),
}


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(SPECIAL + alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=SPECIAL[0], chat_template=TEMPLATE)


def random_model(config):
    """Weights large enough for attention and positions to matter, on a coarse grid so that they compress."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        is_gain = weight.ndim == 1 and not name.endswith("bias")
        weight.data = torch.randint(-7, 8, weight.shape) / 32 + is_gain
    return model


def pack(exports, family, folder):
    """An archive holds only names and contents, in sorted order, so the same exports give the same bytes."""
    with tarfile.open(folder / f"{family}.tar.xz", "w:xz") as archive:
        for name in sorted(file.relative_to(exports).as_posix() for file in exports.glob(f"{family}-*/*")):
            member = tarfile.TarInfo(name)
            member.size = (exports / name).stat().st_size
            with (exports / name).open("rb") as content:
                archive.addfile(member, content)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--genai", required=True, help="the Python that has onnxruntime-genai")
    parser.add_argument("folder", type=Path, help="where the archives go")
    arguments = parser.parse_args()
    from optimum.exporters.onnx import main_export

    with tempfile.TemporaryDirectory() as work:
        for family, config in CONFIGS.items():
            source, exports = Path(work, family), Path(work, "exports")
            random_model(config).save_pretrained(source)
            byte_tokenizer().save_pretrained(source)
            main_export(str(source), exports / f"{family}-optimum", "text-generation-with-past", do_validation=False)
            for precision in {"llama": ["fp32", "int4"], "qwen2": ["fp32"]}.get(family, []):
                target = exports / f"{family}-genai{'' if precision == 'fp32' else f'-{precision}'}"
                builder = [arguments.genai, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-p", precision]
                subprocess.run([*builder, "-i", source, "-o", target, "-c", Path(work, "cache")], check=True)
            pack(exports, family, arguments.folder)


if __name__ == "__main__":
    main()
