"""The command line. Its modules import TensorFlow only once a command runs."""
