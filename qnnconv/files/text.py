"""Users' text, made safe to show."""


def printable(text: str) -> str:
    """Names from a model may hold terminal escapes, which must show as text."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
