"""Predictors that run an export, on a server or in this process."""
