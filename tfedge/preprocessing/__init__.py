"""In-graph image decoding, orientation and resizing, in TensorFlow."""
