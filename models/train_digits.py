"""Train digits.onnx, a small CNN that reads one handwritten digit, and save real inputs for it.

    pip install torch scikit-learn onnx
    python models/train_digits.py

The data is scikit-learn's bundled copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak
(UCI Machine Learning Repository, 1998, CC BY 4.0): 1,797 images of 8×8 pixels.
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

FOLDER = Path(__file__).parent
HELD_OUT, CALIBRATION_SAMPLES, EPOCHS, BATCH = 360, 64, 12, 64


def make_network() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]

    features = [*block(1, 16), *block(16, 32), nn.MaxPool2d(2), *block(32, 32), nn.MaxPool2d(2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))


def train(network: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
    optimiser = torch.optim.AdamW(network.parameters(), lr=2e-3)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimiser.step()
    network.eval()


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)
    network = make_network()
    train(network, images[HELD_OUT:], labels[HELD_OUT:])
    right = (network(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).sum()
    print(f"{right} of {HELD_OUT} held-out images are read right")

    names = {"input_names": ["image"], "output_names": ["logits"]}
    torch.onnx.export(network, (images[:1],), FOLDER / "digits.onnx", opset_version=17, dynamo=False, **names)
    np.savez(FOLDER / "digits_inputs.npz", image=images[7:8].numpy())  # a held-out 7
    np.savez_compressed(FOLDER / "digits_calibration.npz", image=images[-CALIBRATION_SAMPLES:, None].numpy())


if __name__ == "__main__":
    main()
