"""The stages of scripts/rebuild.py. Nothing in the `tfedge` package imports them."""

import tfedge  # noqa: F401  Before Keras, since it selects the CPU kernels.
