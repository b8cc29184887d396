"""The chips that can be targeted."""

import re
from typing import NamedTuple

from qnnconv.errors import UsageError

DEFAULT_SOC = "SM8550"
ESTIMATOR_MHZ = {52: 1498, 72: 1709, 77: 1498}  # the models that have an estimator, and the clock that it assumes


class Soc(NamedTuple):
    name: str
    model: int  # the SDK's number for it
    arch: int  # the Hexagon version
    fp16: bool
    aliases: tuple[str, ...] = ()

    @property
    def has_estimator(self) -> bool:
        return self.model in ESTIMATOR_MHZ


# A chip whose fp16 support Qualcomm does not state is listed with its architecture's other flagships.
SOCS = (
    Soc("SM7325", 35, 68, False, ("Snapdragon 778G",)),
    Soc("SM7750", 86, 73, False, ("Snapdragon 7 Gen 4",)),
    Soc("SM8350", 30, 68, False, ("Snapdragon 888",)),
    Soc("SM8450", 36, 69, True, ("Snapdragon 8 Gen 1",)),
    Soc("SM8475", 42, 69, True, ("Snapdragon 8+ Gen 1",)),
    Soc("SM8550", 43, 73, True, ("Snapdragon 8 Gen 2", "QCS8550")),
    Soc("SM8650", 57, 75, True, ("Snapdragon 8 Gen 3",)),
    Soc("SM8750", 69, 79, True, ("Snapdragon 8 Elite", "QCS8750", "Dragonwing Q-8750")),
    Soc("SM8845", 97, 81, True, ("Snapdragon 8 Gen 5",)),
    Soc("SM8850", 87, 81, True, ("Snapdragon 8 Elite Gen 5",)),
    Soc("SM8950", 113, 85, True, ("Snapdragon 8 Elite Gen 6",)),
    Soc("SM8975", 103, 85, True, ("Snapdragon 8 Elite Extreme Gen 6",)),
    Soc("SC8380XP", 60, 73, True, ("Snapdragon X Elite", "SC8340XP", "Snapdragon X Plus 8-Core")),
    Soc("SC8480XP", 88, 81, True, ("Snapdragon X2 Elite",)),
    Soc("QCS6490", 93, 68, False, ("QCM6490", "Dragonwing QCS6490")),
    Soc("QCM6690", 78, 73, False, ("Dragonwing Q-6690",)),
    Soc("QCS7790", 86, 73, False, ("Dragonwing Q-7790",)),  # the SDK takes it for an SM7750
    Soc("QCS8275", 82, 75, True, ("QCS8300", "Dragonwing IQ-8275")),
    Soc("QCS9100", 77, 73, True, ("QCS9075", "Dragonwing IQ-9075")),
    Soc("SA7255", 67, 75, True, ("SA7255P",)),
    Soc("SA8255", 52, 73, True, ("SA8255P", "SA8650", "SA8650P", "SA8775", "SA8775P")),
    Soc("SA8295", 39, 68, True, ("SA8295P",)),
    Soc("SA8797", 72, 81, True, ("SA8797P",)),
    Soc("SXR2230P", 53, 69, True),
    Soc("SXR2330P", 75, 79, True),
)


def estimator_for(soc: Soc) -> Soc:
    """The chip itself if the SDK has an estimator for it, else the nearest in architecture that has."""
    return soc if soc.has_estimator else min((s for s in SOCS if s.has_estimator), key=lambda s: abs(s.arch - soc.arch))


def _plain(name: str) -> str:
    return re.sub(r"qualcomm|snapdragon|dragonwing|[\s_®-]", "", name.lower())


def find_soc(name: str) -> Soc:
    """By chip number or marketing name, in any letter case."""
    known = {_plain(each): soc for soc in SOCS for each in (soc.name, *soc.aliases)}
    if soc := known.get(_plain(name)):
        return soc
    import difflib

    near = [known[each].name for each in difflib.get_close_matches(_plain(name), known, 1)]
    raise UsageError(f"unknown SoC {name!r}. {f'Did you mean {near[0]}? ' if near else ''}`qnnconv socs` lists them")
