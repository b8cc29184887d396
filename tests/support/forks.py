"""A pool of forked processes, which inherit their function and all that it refers to."""

import multiprocessing

_INHERITED = []


def _call(item):
    return _INHERITED[0](item)


def forked_map(function, items, processes):
    _INHERITED[:] = [function]
    try:
        with multiprocessing.get_context("fork").Pool(processes) as pool:
            return pool.map_async(_call, items, 1).get(timeout=120)
    finally:
        _INHERITED.clear()
