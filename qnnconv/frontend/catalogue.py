"""The list of ops that users see."""

from qnnconv.frontend.builder import builders


def supported_ops() -> dict[str, str]:
    rows = {key: (builder.__doc__ or "").partition("\n")[0] for key, builder in builders().items()}
    return {".".join(filter(None, key)): limits for key, limits in sorted(rows.items())}
