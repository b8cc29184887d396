"""Loading ONNX's checker takes longer than a small conversion, so it is asked only once something has gone wrong."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from qnnconv.errors import QnnconvError
from qnnconv.frontend.inference import complaint_about
from qnnconv.frontend.reader import Model

P = ParamSpec("P")
R = TypeVar("R")


def diagnosed(work: Callable[Concatenate[Model, P], R]) -> Callable[Concatenate[Model, P], R]:
    """Passes take a valid model for granted. If one trips over an invalid model, say what is wrong with that."""

    @functools.wraps(work)
    def run(model: Model, /, *args: P.args, **keywords: P.kwargs) -> R:
        try:
            return work(model, *args, **keywords)
        except (QnnconvError, OSError, MemoryError):
            raise
        except Exception as error:
            if complaint := complaint_about(model.proto):
                raise QnnconvError(f"the model is invalid: {complaint}") from error
            raise

    return run
