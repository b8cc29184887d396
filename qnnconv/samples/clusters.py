"""Features that vary little beside their size, and so need more digits than fp16 has."""

from collections.abc import Iterable

import numpy as np

from qnnconv.graph import Array
from qnnconv.graph.ranges import Interval
from qnnconv.samples.hints import Span

MAX_CLUSTERS = 8  # reading one costs some twenty ops
_GAP = 1 / 8  # of their size; values that are further apart belong to different clusters
_MARGIN = 1 / 32  # of a cluster's size, added at each end
_MAX_VALUES = 2**16  # of a sample that clusters are looked for in


def clusters(values: Iterable[Array], told: Span | None) -> list[Interval]:
    """The narrow ranges far from zero in which an input's features lie, such as a city's latitudes."""
    found: list[Interval] = []
    if told is not None:
        ends = np.stack(np.broadcast_arrays(*told), -1).reshape(-1, 2)
        found += map(tuple, np.unique(ends, axis=0).tolist())
    seen = np.unique(np.concatenate([[], *(each.ravel()[:: each.size // _MAX_VALUES + 1] for each in values)]))
    if (seen := seen[np.isfinite(seen)].astype(np.float64)).size:
        runs = np.split(seen, np.flatnonzero(np.diff(seen) > _GAP * np.abs(seen[1:])) + 1)
        found += [(float(run[0]), float(run[-1])) for run in runs if told is None or run.size > 1]
    kept: list[Interval] = []
    for low, high in sorted((each for each in found if _tightness(each) > 2), key=_tightness, reverse=True):
        if not any(start <= low and high <= stop for start, stop in kept):
            margin = max((high - low) / 2, _MARGIN * abs(high))
            kept.append((low - margin, high + margin))
    return kept[:MAX_CLUSTERS]


def _tightness(interval: Interval) -> float:
    """A single value tells nothing of its feature's spread, and counts for little."""
    low, high = interval
    return min(abs(low), abs(high)) / (high - low) if high > low else 3 * bool(low)
