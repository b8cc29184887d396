"""Searches over plans: tuning and automatic precision."""
