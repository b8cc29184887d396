"""Bringing every exporter's spelling to one form, which fp16 can compute."""
