"""Other forms of an op, for faults of the SDK that no erratum knows. A failed check chooses among them."""

from qnnconv.passes.errata.forms import arrangements, identities  # noqa: F401
from qnnconv.passes.errata.forms.registry import FORMS, apply_forms, signature

__all__ = ["FORMS", "apply_forms", "signature"]
