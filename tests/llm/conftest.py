import functools
import tarfile
from pathlib import Path

import pytest

import qnnconv


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """Tiny random decoders from the two real exporters. models/tiny_decoders.py makes them."""
    folder = tmp_path_factory.mktemp("exports")
    for family in Path(__file__).with_name("exports").glob("*.tar.xz"):
        with tarfile.open(family) as archive:
            archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def bundle(exports, tmp_path_factory):
    @functools.cache
    def convert(name, **options):
        folder = tmp_path_factory.mktemp("bundle")
        qnnconv.convert_llm(exports / name, folder, context=64, chunk=16, **{"estimate": False, **options})
        return folder

    return convert
