"""The exceptions that tfedge raises for invalid input. Their messages address the user."""


class TfedgeError(Exception):
    """Base class: the command line prints these as one line, with no traceback."""


class ImageError(TfedgeError):
    """An image cannot be read, or exceeds a size limit."""


class DataError(TfedgeError):
    """A dataset, an image directory or an output path is invalid."""


class ModelError(TfedgeError):
    """A model or its weights cannot be found, read or exported."""


class TrainingError(TfedgeError):
    """A training run cannot start or continue."""


class ServerError(TfedgeError):
    """A model server is unreachable, or its response is not that of a tfedge export."""
