"""Computes the fields of `Result` that depend on the file and not on the model."""

from typing import Any

from tfedge.imaging.provenance.credentials import validate_manifest
from tfedge.imaging.provenance.exif import has_date_mismatch, has_dimension_mismatch, read_position
from tfedge.imaging.provenance.fields import ProvenanceOptions
from tfedge.imaging.provenance.inconclusive import find_inconclusive_reason
from tfedge.imaging.provenance.thumbnail import has_thumbnail_mismatch
from tfedge.imaging.reading import StoredImage


def examine_provenance(image: StoredImage, options: ProvenanceOptions) -> dict[str, Any]:
    """Return the provenance fields of `Result`, by name."""
    headers = image.headers
    outcomes = (validate_manifest(file, options.trust_anchors) for file in headers.signed_files)
    validations = [validation for validation in outcomes if validation]
    declares_ai = image.metadata.declares_ai or any(item.declares_ai for item in validations)
    credentials = (validation.credentials for validation in validations)
    return {
        "metadata": image.metadata._replace(declares_ai=declares_ai),
        "inconclusive": find_inconclusive_reason(image),
        "jpeg_quality": headers.jpeg_quality,
        "metadata_flags": list_metadata_flags(image),
        # Of an image's and its PDF's, an invalid one takes precedence, and then the image's.
        "content_credentials": min(credentials, key=lambda c: c.status == "valid", default=None),
        "gps": read_position(headers) if options.gps else None,
    }


def list_metadata_flags(image: StoredImage) -> tuple[str, ...]:
    """Return the keys of `METADATA_FLAGS` that apply to `image`."""
    flags = {
        "thumbnail_mismatch": has_thumbnail_mismatch(image),
        "dimension_mismatch": has_dimension_mismatch(image.headers, *image.pixels.shape[1::-1]),
        "date_mismatch": has_date_mismatch(image.headers),
    }
    return tuple(name for name, is_set in flags.items() if is_set)
