"""Lists and decodes the images that the pages of a PDF draw."""
