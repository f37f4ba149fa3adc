"""The provenance options, and the values that results hold."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tfedge.errors import DataError
from tfedge.utils.paths import PathLike, parse_path

# The values of `Result.inconclusive` and of `Result.metadata_flags`, with their display text.
INCONCLUSIVE_REASONS = {
    "blank": "the image is almost blank",
    "too_small": "the image is too small",
    "screenshot": "the image is a screenshot or a rendered graphic",
    "heavily_compressed": "the image is heavily compressed",
    "recompressed": "the image was recompressed, as messengers do",
}
METADATA_FLAGS = {
    "thumbnail_mismatch": "The EXIF thumbnail differs from the image",
    "dimension_mismatch": "The EXIF dimensions have another aspect ratio than the image",
    "date_mismatch": "The EXIF dates are inconsistent",
}


class ContentCredentials(NamedTuple):
    """The outcome of validating a file's active C2PA manifest."""

    status: Literal["valid", "invalid"]
    signer: str | None = None  # The certificate's organization. Anyone can claim any name.
    trusted: bool | None = None  # Whether it is valid and in the trust list; None without a list.
    reason: str | None = None  # Why it is invalid.


class GpsPosition(NamedTuple):
    """Decimal degrees; north and east are positive."""

    latitude: float
    longitude: float


@dataclass(frozen=True)
class ProvenanceOptions:
    """What `detect` reads from a file, beyond the defaults. It is picklable.

    Attributes:
        gps: Whether results include the EXIF position.
        trust_list: A PEM file of trusted root certificates, which is read on construction.
    """

    gps: bool = False
    trust_list: PathLike | None = None
    trust_anchors: str | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.trust_list is not None:
            object.__setattr__(self, "trust_anchors", _read_trust_list(self.trust_list))

    @property
    def trust_list_id(self) -> str | None:
        """Identifies the content of `trust_list`."""
        return self.trust_anchors and hashlib.sha256(self.trust_anchors.encode()).hexdigest()[:16]


def _read_trust_list(path: PathLike) -> str:
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    try:
        certificates = x509.load_pem_x509_certificates(parse_path(path).read_bytes())
    except OSError as error:
        raise DataError(f"cannot read the trust list {path}: {error.strerror or error}") from error
    except ValueError as error:
        raise DataError(f"the trust list {path} must contain PEM certificates") from error
    return "".join(certificate.public_bytes(Encoding.PEM).decode() for certificate in certificates)


DEFAULT_PROVENANCE = ProvenanceOptions()
