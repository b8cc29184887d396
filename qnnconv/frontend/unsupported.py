"""Why an op has no builder."""

from qnnconv.errors import Refusal

CPU_CURE = "Use --cpu-fallback, or cut the graph before it with --outputs"

REASONS = {
    "its output's shape depends on the data, and the HTP needs fixed shapes": (
        "Compress", "ImageDecoder", "NonMaxSuppression", "NonZero", "Unique",
    ),
    "it draws random numbers, and a binary would give the same ones on every run": (
        "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike",
    ),
    "it works on strings, which the HTP has no type for": (
        "RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit",
    ),
}  # fmt: skip
REASON_OF = {op: reason for reason, ops in REASONS.items() for op in ops}


def no_builder(domain: str, op: str) -> Refusal:
    if domain:
        return Refusal(f"no builder takes {domain}.{op}", "Install a builder for it, or use --cpu-fallback")
    return Refusal(REASON_OF.get(op, f"no builder takes {op}"), CPU_CURE)
