"""Batches for `fit`, from records through `tf.data` or from on-the-fly synthesis."""
