"""Feature extractors, and the loading of their pretrained weights."""
