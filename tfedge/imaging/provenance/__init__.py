"""Evidence from the file rather than from the model. It never affects a score."""
