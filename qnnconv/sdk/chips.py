"""The chips that can be targeted."""

import re
from typing import NamedTuple

from qnnconv.errors import UsageError
from qnnconv.files import PathLike

DEFAULT_SOC = "SM8550"
OLDEST_ARCH = 68  # older Hexagons have no HTP
# The models that have an estimator, and the clock that it assumes. Of two that are equally near, the first stands in.
ESTIMATOR_MHZ = {52: 1498, 62: 1287, 72: 1709, 77: 1498}


class Soc(NamedTuple):
    name: str
    model: int  # the SDK's number for it
    arch: int  # the Hexagon version
    fp16: bool
    aliases: tuple[str, ...] = ()

    @property
    def has_estimator(self) -> bool:
        return self.model in ESTIMATOR_MHZ

    @property
    def most_speedup(self) -> int:
        """Floors are those of a v73 chip. Later ones do up to twice as much in a cycle."""
        return 1 if self.arch == 73 else 2


# The numbers are those of QnnTypes.h. The architecture is what the SDK records in a binary for that number, and fp16
# is whether SDK 2.53 accepts it. The exception is SM8350, for which the SDK accepts fp16 but AI Hub lists none.
SOCS = (
    Soc("SM6450", 50, 73, False, ("Snapdragon 6 Gen 1",)),
    Soc("SM6475", 76, 73, False, ("Snapdragon 6 Gen 3",)),
    Soc("SM6650", 74, 73, False, ("Snapdragon 6 Gen 4",)),
    Soc("SM7315", 38, 68, False),
    Soc("SM7325", 35, 68, False, ("Snapdragon 778G",)),
    Soc("SM7350", 32, 68, False, ("Snapdragon 780G",)),
    Soc("SM7435", 61, 73, False, ("Snapdragon 7s Gen 2",)),
    Soc("SM7450", 41, 69, True, ("Snapdragon 7 Gen 1",)),
    Soc("SM7475", 54, 69, False, ("Snapdragon 7+ Gen 2",)),
    Soc("SM7550", 64, 73, False, ("Snapdragon 7 Gen 3",)),
    Soc("SM7635", 73, 73, False, ("Snapdragon 7s Gen 3",)),
    Soc("SM7675", 70, 73, False, ("Snapdragon 7+ Gen 3",)),
    Soc("SM7750", 86, 73, False, ("Snapdragon 7 Gen 4",)),
    Soc("SM8325", 34, 68, False),
    Soc("SM8350", 30, 68, False, ("Snapdragon 888",)),
    Soc("SM8450", 36, 69, True, ("Snapdragon 8 Gen 1",)),
    Soc("SM8475", 42, 69, True, ("Snapdragon 8+ Gen 1",)),
    Soc("SM8550", 43, 73, True, ("Snapdragon 8 Gen 2", "QCS8550")),
    Soc("SM8635", 68, 73, False, ("Snapdragon 8s Gen 3",)),
    Soc("SM8650", 57, 75, True, ("Snapdragon 8 Gen 3",)),
    Soc("SM8735", 85, 73, False, ("Snapdragon 8s Gen 4",)),
    Soc("SM8750", 69, 79, True, ("Snapdragon 8 Elite", "QCS8750", "Dragonwing Q-8750")),
    Soc("SM8845", 97, 81, True, ("Snapdragon 8 Gen 5",)),
    Soc("SM8850", 87, 81, True, ("Snapdragon 8 Elite Gen 5",)),
    Soc("SM8950", 113, 85, True, ("Snapdragon 8 Elite Gen 6",)),
    Soc("SM8975", 103, 85, True, ("Snapdragon 8 Elite Extreme Gen 6",)),
    Soc("SC8280X", 37, 68, False, ("Snapdragon 8cx Gen 3", "SC8280XP")),
    Soc("SC8380XP", 60, 73, True, ("Snapdragon X Elite", "SC8340XP", "Snapdragon X Plus 8-Core")),
    Soc("SC8480XP", 88, 81, True, ("Snapdragon X2 Elite",)),
    Soc("QCS6490", 93, 68, False, ("QCM6490", "Dragonwing QCS6490")),
    Soc("QCM6690", 78, 73, False, ("Dragonwing Q-6690",)),
    Soc("QCS7790", 86, 73, False, ("Dragonwing Q-7790",)),  # the SDK takes it for an SM7750
    Soc("QCS8275", 82, 75, True, ("QCS8300", "Dragonwing IQ-8275")),
    Soc("QCS9100", 77, 73, True, ("QCS9075", "Dragonwing IQ-9075")),
    Soc("SA7255", 67, 75, True, ("SA7255P", "SA8620P")),
    Soc("SA8255", 52, 73, True, ("SA8255P", "SA8650", "SA8650P", "SA8775", "SA8775P")),
    Soc("SA8295", 39, 68, True, ("SA8295P",)),
    Soc("SA8540", 62, 68, True, ("SA8540P",)),
    Soc("SA8797", 72, 81, True, ("SA8797P",)),
    Soc("SSG2115P", 46, 73, False),
    Soc("SSG2125P", 58, 73, False),
    Soc("SXR1230P", 45, 73, False),
    Soc("SXR2230P", 53, 69, True),
    Soc("SXR2330P", 75, 79, True),
)


def estimator_for(soc: Soc) -> Soc:
    """The chip itself if the SDK has an estimator for it, else the nearest in architecture that has."""
    candidates = [each for model in ESTIMATOR_MHZ for each in SOCS if each.model == model]
    if soc.arch > OLDEST_ARCH:  # the oldest lacks ops and encodings that all later ones have
        candidates = [each for each in candidates if each.arch > OLDEST_ARCH]
    return soc if soc.has_estimator else min(candidates, key=lambda each: abs(each.arch - soc.arch))


def _plain(name: str) -> str:
    """Without brands, spacing, and the suffixes of a part's variants, as in SM8550P and SM8650-AB."""
    name = re.sub(r"(?<=\d{4})p?(-a[a-z])?$", "", name.strip().lower())
    return re.sub(r"qualcomm|snapdragon|dragonwing|^soc|[\s_®-]", "", name)


def find_soc(name: str | int, sdk: PathLike | None = None) -> Soc:
    """By part number, marketing name or the SDK's number. A number that is not listed is put to the `sdk`."""
    plain = _plain(str(name))
    known = {_plain(each): soc for soc in SOCS for each in (soc.name, *soc.aliases)}
    if soc := known.get(plain):
        return soc
    if re.fullmatch(r"[1-9][0-9]{0,2}", plain):
        if listed := next((soc for soc in SOCS if soc.model == int(plain)), None):
            return listed
        from qnnconv.sdk.probes import unlisted_soc

        return unlisted_soc(int(plain), str(sdk) if sdk else None)
    parts = {each.upper(): soc for each, soc in known.items() if re.sub(r"^[a-z]+|xp?$", "", each) == plain}
    if len(chips := set(parts.values())) == 1:
        return chips.pop()
    if chips:
        raise UsageError(f"the SoC {name!r} could be {' or '.join(parts)}. Give its letters too")
    # No chip is suggested: one whose name is spelt nearly alike may have another architecture.
    raise UsageError(
        f"unknown SoC {name!r}. `qnnconv socs` lists the names. For another chip, give the SDK's soc_model number"
    )
