"""Paths, atomic writes, executors and runtime configuration."""
