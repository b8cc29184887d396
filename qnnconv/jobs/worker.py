"""The process that builds one job. It reads the request from a file, and writes its reply over that."""

import os
import pickle
import sys
import threading
import traceback
from pathlib import Path

from qnnconv.errors import QnnconvError
from qnnconv.frontend.reader import Model, read_model
from qnnconv.options import Options
from qnnconv.outputs.cache import through_cache
from qnnconv.outputs.delivery import toolchain_for, write_draft
from qnnconv.outputs.result import Result
from qnnconv.outputs.sources import source_files


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _convert(path: Path, options: Options, draft: Path) -> Result:
    with toolchain_for(options) as toolchain:
        toolchain.preload()
        model = read_model(path)

        def build(model: Model, options: Options, draft: Path) -> Result:
            return write_draft(model, options, toolchain, draft)

        if options.cache:
            return through_cache(model, options, source_files(model, options), draft, build)
        return build(model, options, draft)


def main(exchange: Path) -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the other cores have jobs too
    threading.Thread(target=_end_with_parent, daemon=True).start()
    model, values, draft = pickle.loads(exchange.read_bytes())
    options = Options(**values)
    reply: object
    try:
        reply = _convert(model, options, draft)
    except QnnconvError as error:
        reply = error
    except (OSError, MemoryError) as error:
        reply = QnnconvError(str(error) or "out of memory")
    except Exception as error:
        traceback.print_exc()
        reply = RuntimeError(f"a fault in qnnconv: {error!r}")
    exchange.write_bytes(pickle.dumps(reply))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
