"""The two R-CNNs, with their streams, heads and losses."""
