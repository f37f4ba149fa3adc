"""Keras layers and fixed filters that several models share."""
