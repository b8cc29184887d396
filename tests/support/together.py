"""Many small cases as one model, since each binary costs time."""

import re


def together(cases):
    """The nodes and outputs. A case's `y` takes the case's name, and its other tensors get that as a prefix."""
    nodes = []
    for name, text in cases.items():
        own = set(re.findall(r"(?m)^\s*(\w+) = ", text.replace(";", "\n")))
        renamed = {tensor: name if tensor == "y" else f"{name}_{tensor}" for tensor in own}
        nodes.append(re.sub(r"\b\w+\b(?![(<=])", lambda word, new=renamed: new.get(word[0], word[0]), text))
    return "\n".join(nodes).replace(";", "\n"), " ".join(cases)
