"""The `Predictor` interface, its in-process implementations, and calibration."""
