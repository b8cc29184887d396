"""The forms of output besides a bare context binary."""
