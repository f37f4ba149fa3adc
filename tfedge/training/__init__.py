"""Training runs: configuration, data sources, optimizers, checkpoints and calibration."""
