"""Plumbing for files: writing them whole, reading typed records, and showing users' text."""

import os

PathLike = str | os.PathLike[str]
