"""The search for a mixed precision: which layers need more than 8 bits, by their noise and their cost."""

from collections.abc import Iterator, Sequence

from qnnconv.graph import Tensor
from qnnconv.graph.cost import DDR_BYTES_PER_CYCLE, macs
from qnnconv.options import PRECISIONS
from qnnconv.passes.quantize.groups import groups_of
from qnnconv.passes.quantize.simulation import Simulation

# What the estimator gives on large layers: multiply-adds a cycle, and cycles for each value that an op writes.
_RATES = {"w8a8": (14600, 0.02), "w8a16": (6900, 0.06), "fp16": (2700, 0.04)}
Mix = dict[int, str]  # a precision for each group


class Mixer:
    def __init__(self, simulation: Simulation, names: Sequence[str], method: str) -> None:
        """`names` are the precisions to choose from, narrowest first."""
        self._simulation, self._names, self._method = simulation, names, method
        self._groups = groups_of(simulation.graph)
        self._tried: dict[tuple[tuple[int, str], ...], float] = {}
        numbers = sorted(set(self._groups.values()))
        floats = dict.fromkeys(numbers, "fp16")
        self._noise = {
            (g, name): 0 if name == "fp16" else self.noise(floats | {g: name}) for g in numbers for name in names
        }
        self._cycles = dict.fromkeys(self._noise, 1.0)
        for tensor, group in self._groups.items():
            for name in names:
                self._cycles[group, name] += _cycles(tensor, name)

    def noise(self, mix: Mix) -> float:
        if (key := tuple(sorted(mix.items()))) not in self._tried:
            self._tried[key] = self._simulation.noise(lambda y: PRECISIONS[mix[self._groups[y]]], self._method)
        return self._tried[key]

    def cheapest(self, min_snr_db: float, widest: str) -> Mix | None:
        """The first mix on the way from narrow to wide whose simulation reaches the SNR."""
        allowed = 10 ** (-min_snr_db / 10)
        for mix in self._widening(self._names[: self._names.index(widest) + 1]):
            # Noises do not quite add up, so their sum only says when a simulation is worth running.
            if sum(self._noise[each] for each in mix.items()) <= 1.5 * allowed and self.noise(mix) <= allowed:
                return mix
        return None

    def _widening(self, names: Sequence[str]) -> Iterator[Mix]:
        """Each step takes away the most noise for its cycles."""
        mix = {group: names[0] for group, _ in self._noise}

        def worth(step: tuple[int, str]) -> float:
            now = step[0], mix[step[0]]
            return (self._noise[now] - self._noise[step]) / max(self._cycles[step] - self._cycles[now], 1)

        yield dict(mix)
        while steps := [(g, wider) for g, name in mix.items() for wider in names[names.index(name) + 1 :]]:
            group, wider = max(steps, key=worth)
            mix[group] = wider
            yield dict(mix)


def _cycles(tensor: Tensor, name: str) -> float:
    macs_per_cycle, per_value = _RATES[name]
    weight_bytes = sum(x.size for x in tensor.inputs[1:] if x.is_constant) * (2 if name == "fp16" else 1)
    return max(macs(tensor) / macs_per_cycle, weight_bytes / DDR_BYTES_PER_CYCLE) + tensor.size * per_value
