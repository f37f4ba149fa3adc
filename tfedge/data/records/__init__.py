"""TFRecords: their schema, parsing, reading, writing and conversion."""
