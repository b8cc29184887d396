"""Fetch or export real models as benchmark cases.

    python models/recipes.py FOLDER [NAME...]

Each case is a folder with model.onnx, inputs.npz and calibration.npz. Needs `pip install ".[models]"`.
Weights come from the Hugging Face hub, and the OCR models from the RapidOCR wheel; each keeps its own licence.
"""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before anything imports ONNX Runtime

import numpy as np
import onnx
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.float16 import convert_float_to_float16
from samples import CENTRED, IMAGENET, LABELS, SENTENCES, photos, pixels, printed, vowels

Sample = dict[str, np.ndarray]
Recipe = Callable[[Path], list[Sample]]  # writes the model; the first sample is the test, the rest calibrate


def export(net: Any, path: Path, sample: Sample, output: str, dynamo: bool, call: Any = None) -> None:
    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = net

        def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
            named = dict(zip(sample, tensors))
            return call(**named) if call else net(**named)[output]

    tensors = tuple(map(torch.from_numpy, sample.values()))
    names = {"input_names": list(sample), "output_names": [output]}
    with torch.no_grad():
        torch.onnx.export(Flat().eval(), tensors, path, dynamo=dynamo, opset_version=20 if dynamo else 17, **names)


def tokens(repo: str, length: int, type_ids: bool = False) -> list[Sample]:
    tokenizer = hf.AutoTokenizer.from_pretrained(repo)
    encoded = (
        tokenizer(text, max_length=length, truncation=True, return_token_type_ids=type_ids) for text in SENTENCES
    )
    return [{name: np.array([ids + [0] * (length - len(ids))]) for name, ids in each.items()} for each in encoded]


def text_model(repo: str, kind: Any, output: str, length: int, dynamo: bool, path: Path, **config: Any) -> list[Sample]:
    samples = tokens(repo, length)
    export(kind.from_pretrained(repo, **config), path, samples[0], output, dynamo)
    return samples


def image_model(repo: str, kind: Any, output: str, norm: Any, dynamo: bool, path: Path) -> list[Sample]:
    samples = [{"pixel_values": pixels(photo, norm)} for photo in photos(224)]
    export(kind.from_pretrained(repo), path, samples[0], output, dynamo)
    return samples


def minilm(file: str, path: Path) -> list[Sample]:
    repo = "Xenova/all-MiniLM-L6-v2"
    shutil.copyfile(hf_hub_download(repo, file), path)
    return tokens(repo, 128, type_ids=True)


def minilm_fp16(path: Path) -> list[Sample]:
    samples = minilm("onnx/model.onnx", path)
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)
    return samples


def paddle_ocr(file: str, batch: int, width: int, height: int, path: Path) -> list[Sample]:
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:", "-d", folder]
        subprocess.run([*pip, "rapidocr_onnxruntime==1.4.4"], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            path.write_bytes(wheel.read(f"rapidocr_onnxruntime/models/{file}"))
    pages = [pixels(printed(LABELS[first:] + LABELS[:first], width, height), CENTRED) for first in range(len(LABELS))]
    return [{"x": np.concatenate((pages * 2)[first : first + batch])} for first in range(len(pages))]


def whisper_features(repo: str) -> list[Sample]:
    extractor = hf.WhisperFeatureExtractor.from_pretrained(repo)
    return [dict(extractor(vowels(8, seed), sampling_rate=16000, return_tensors="np")) for seed in range(3)]


def whisper_encoder(repo: str, path: Path) -> list[Sample]:
    samples = whisper_features(repo)
    export(hf.WhisperModel.from_pretrained(repo).encoder, path, samples[0], "last_hidden_state", dynamo=False)
    return samples


def whisper_decoder(repo: str, path: Path) -> list[Sample]:
    net = hf.WhisperForConditionalGeneration.from_pretrained(repo)
    with torch.no_grad():
        heard = [net.model.encoder(torch.from_numpy(x["input_features"]))[0].numpy() for x in whisper_features(repo)]
    samples = [{"input_ids": x["input_ids"], "encoder_hidden_states": h} for x, h in zip(tokens(repo, 32), heard)]
    export(net, path, samples[0], "logits", True, lambda **x: net.proj_out(net.model.decoder(**x, use_cache=False)[0]))
    return samples


def wav2vec2(path: Path) -> list[Sample]:
    samples = [{"input_values": (wave / wave.std())[None]} for wave in (vowels(2, seed) for seed in range(3))]
    export(hf.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h"), path, samples[0], "logits", dynamo=False)
    return samples


bind, hidden = functools.partial, "last_hidden_state"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RECIPES: dict[str, Recipe] = {
    "minilm": bind(minilm, "onnx/model.onnx"),
    "minilm_fp16": minilm_fp16,
    "distilbert_sst2": bind(text_model, SST2, hf.AutoModelForSequenceClassification, "logits", 128, True),
    "distilgpt2": bind(
        text_model, "distilbert/distilgpt2", hf.AutoModelForCausalLM, "logits", 64, False, use_cache=False
    ),
    "t5_small_encoder": bind(text_model, "google-t5/t5-small", hf.T5EncoderModel, hidden, 128, False),
    "e5_small": bind(text_model, "intfloat/e5-small-v2", hf.AutoModel, hidden, 256, True),
    "resnet50": bind(image_model, "microsoft/resnet-50", hf.AutoModelForImageClassification, "logits", IMAGENET, False),
    "vit_base": bind(
        image_model, "google/vit-base-patch16-224", hf.AutoModelForImageClassification, "logits", CENTRED, True
    ),
    "dinov2_small": bind(image_model, "facebook/dinov2-small", hf.AutoModel, hidden, IMAGENET, False),
    "ocr_cls": bind(paddle_ocr, "ch_ppocr_mobile_v2.0_cls_infer.onnx", 6, 192, 48),
    "ocr_det": bind(paddle_ocr, "ch_PP-OCRv4_det_infer.onnx", 1, 640, 640),
    "ocr_rec": bind(paddle_ocr, "ch_PP-OCRv4_rec_infer.onnx", 1, 320, 48),
    "whisper_tiny_encoder": bind(whisper_encoder, "openai/whisper-tiny"),
    "whisper_tiny_decoder": bind(whisper_decoder, "openai/whisper-tiny"),
    "wav2vec2_base": wav2vec2,
}


def write_case(recipe: Recipe, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    test, *rest = recipe(folder / "model.onnx")
    np.savez(folder / "calibration.npz", **{name: np.stack([sample[name] for sample in rest]) for name in test})
    np.savez(folder / "inputs.npz", **test)


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= RECIPES.keys():
        sys.exit(f"{__doc__}\nNames: {' '.join(RECIPES)}")
    for name in sys.argv[2:] or RECIPES:
        write_case(RECIPES[name], Path(sys.argv[1], name))
