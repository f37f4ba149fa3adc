"""Combines the R-CNN's predictions with the evidence of the branches."""
