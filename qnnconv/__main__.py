"""The program's entry. It takes charge of Ctrl-C before it imports anything slow."""

import os
import signal
import sys


def _abort(*_details: object) -> None:
    """With no unwinding: children end with us, and scratch folders are swept."""
    os.write(2, b"\nAborted!\n")
    os._exit(1)


def main() -> None:
    interrupted = False

    def interrupt(*_details: object) -> None:
        nonlocal interrupted
        interrupted = True
        signal.signal(signal.SIGINT, _abort)  # for a second Ctrl-C
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as it is in a background job
        signal.signal(signal.SIGINT, interrupt)
    # An interrupt may strike in a finalizer, or in an extension's import, which turns it into another error.
    sys.unraisablehook = lambda details: _abort() if interrupted else sys.__unraisablehook__(details)
    sys.excepthook = lambda *details: _abort() if interrupted else sys.__excepthook__(*details)
    from qnnconv import cli

    cli.main()


if __name__ == "__main__":
    main()
