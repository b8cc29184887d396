"""The child process: the only ctypes in the project. It imports no numpy, to start quickly and stay small."""
