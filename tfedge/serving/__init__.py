"""Export for TensorFlow Serving, and the clients of an export."""
