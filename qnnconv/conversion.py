"""One conversion, from a model to a file."""

import os
from typing import TYPE_CHECKING

from qnnconv.chips import find_soc
from qnnconv.errors import UsageError
from qnnconv.files import replacing
from qnnconv.options import ModelSource, Options
from qnnconv.sdk.locate import find_sdk
from qnnconv.sdk.process import SdkProcess

if TYPE_CHECKING:
    from qnnconv.result import Result


def convert_with(source: ModelSource, options: Options) -> "Result":
    """Convert an ONNX model, given as a path or a ModelProto, to a QNN context binary."""
    find_soc(options.soc)
    if options.output is None:
        raise UsageError("name the file to write with -o")
    sources = [source] if isinstance(source, str | os.PathLike) else []
    with SdkProcess(find_sdk(options.sdk), options.verbose) as process, replacing(options.output, sources) as draft:
        # Imported while the SDK loads.
        from qnnconv.compiling import compile_model
        from qnnconv.frontend.reader import read_model
        from qnnconv.report import write_report

        result = compile_model(read_model(source), options, process, draft)
        if options.report:
            write_report(result, options.report)
    return result
