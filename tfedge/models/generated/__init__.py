"""Predictions that do not concern tampering: redactions, overlays and generated images."""
