"""The four classical methods that the paper compares with. Each yields a heatmap and no label."""
