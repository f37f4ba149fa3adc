"""Metrics, and the evaluation of a predictor on a labelled dataset."""
