"""The Keras models and their branches, configs and serialization."""
