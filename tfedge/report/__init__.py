"""Renders results as HTML, text and plots."""
