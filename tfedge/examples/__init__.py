"""A forgery that ships with the package; examples/make_example.py makes it."""

from pathlib import Path

EXAMPLE = Path(__file__).with_name("forged.jpg")
