"""Reruns the experiments of Wei et al. 2019."""
