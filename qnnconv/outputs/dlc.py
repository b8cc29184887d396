"""A DLC: the optimised graph before it is compiled for one chip, as Qualcomm's own tools take it."""

import re
import zipfile
from pathlib import Path

from qnnconv.errors import SdkError
from qnnconv.frontend.reader import Model
from qnnconv.options import Options
from qnnconv.outputs.binary import write_binary
from qnnconv.outputs.result import Result
from qnnconv.sdk.compiler import send_graph
from qnnconv.sdk.locate import find_sdk
from qnnconv.sdk.process import SdkProcess
from qnnconv.sdk.toolchain import Toolchain


def write_dlc(model: Model, options: Options, toolchain: Toolchain, draft: Path) -> Result:
    """The graph is compiled too: the DLC writer accepts any op, so only compiling shows that the HTP can run it."""
    result, graph = write_binary(model, options, toolchain, draft)
    draft.unlink()
    options.progress("Writing the DLC")
    with SdkProcess(find_sdk(options.sdk), options.verbose, backend="QnnIr") as writer:
        writer.tell("open_context", soc_model=None, share_weights=False)
        writer.tell("context.begin_dlc_graph", name=graph.name, path=str(draft))
        send_graph(writer, graph)
        writer.call("context.write_dlc")
    _remove_timestamps(draft)
    result.size_bytes = draft.stat().st_size
    return result


def _remove_timestamps(path: Path) -> None:
    """So that the same model gives the same bytes. A DLC is a zip file, with no compression and no checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if member.filename.startswith("dlc.metadata")]
    except (zipfile.BadZipFile, FileNotFoundError):
        raise SdkError("the SDK did not finish writing the DLC. Is the disk full?") from None
    with path.open("r+b") as file:
        for member in members:
            file.seek(member.header_offset)
            content = file.read(len(member.FileHeader()) + member.compress_size)
            file.seek(member.header_offset)
            file.write(re.sub(rb"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC", b"1980-01-01 00:00:00 UTC", content))
