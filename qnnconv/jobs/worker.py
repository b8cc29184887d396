"""The process that builds one job. It reads the request from a file, and writes its reply over that."""

import os
import pickle
import signal
import sys
import threading
import traceback
from pathlib import Path

from qnnconv.errors import QnnconvError
from qnnconv.frontend.reader import read_model
from qnnconv.options import Options
from qnnconv.outputs.delivery import toolchain_for, write_draft


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main(exchange: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the other cores have jobs too
    threading.Thread(target=_end_with_parent, daemon=True).start()
    model, values, draft = pickle.loads(exchange.read_bytes())
    options = Options(**values)
    reply: object
    try:
        with toolchain_for(options) as toolchain:
            toolchain.preload()
            reply = write_draft(read_model(model), options, toolchain, draft)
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
