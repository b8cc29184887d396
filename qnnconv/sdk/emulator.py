"""Qualcomm's emulator cannot load shared weights, so a binary that has them gets an emulator binary that does not."""

import hashlib
import platform
from pathlib import Path

ON_EMULATOR = platform.machine().lower() in ("x86_64", "amd64")


def emulator_binary_path(binary: Path) -> Path:
    """Beside the binary, and named by its hash, so that it is never run for another."""
    with binary.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return binary.with_name(f"emulator-{digest[:12]}.bin")


def find_emulator_binary(binary: Path) -> Path | None:
    return path if binary.is_file() and (path := emulator_binary_path(binary)).is_file() else None
