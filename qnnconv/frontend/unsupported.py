"""Why an op has no builder."""

from qnnconv.errors import Refusal

CPU_CURE = "Use --cpu-fallback, or cut the graph before it with --outputs"

RANDOM_OPS = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_DATA_DEPENDENT_OPS = ("Compress", "ImageDecoder", "NonMaxSuppression", "NonZero", "Unique")
_STRING_OPS = ("RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit")
REASON_OF = {
    **dict.fromkeys(RANDOM_OPS, "it draws random numbers, and a binary would give the same ones on every run"),
    **dict.fromkeys(_DATA_DEPENDENT_OPS, "its output's shape depends on the data, and the HTP needs fixed shapes"),
    **dict.fromkeys(_STRING_OPS, "it works on strings, which the HTP has no type for"),
}


def no_builder(domain: str, op: str) -> Refusal:
    if domain:
        return Refusal(f"no builder takes {domain}.{op}", "Install a builder for it, or use --cpu-fallback")
    return Refusal(REASON_OF.get(op, f"no builder takes {op}"), CPU_CURE)
