"""Datasets: their layouts and splits, TFRecords, synthesis, and the input pipelines for `fit`."""
