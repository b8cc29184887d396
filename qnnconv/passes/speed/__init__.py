"""Choosing the forms and layouts that the HTP runs fastest."""
