"""Validates Content Credentials (C2PA) offline."""

import io
import json
import re
from functools import lru_cache
from typing import Any, NamedTuple

from tfedge.imaging.ai_labels import AI_SOURCE_TYPES
from tfedge.imaging.metadata import decode_text
from tfedge.imaging.provenance.fields import ContentCredentials

OFFLINE_SETTINGS = {
    "verify": {"remote_manifest_fetch": False, "ocsp_fetch": False},
    # Identity assertions would resolve `did:web` names regardless of `allowed_network_hosts`.
    "core": {"allowed_network_hosts": [], "decode_identity_assertions": False},
}
# Patterns of C2PA failure codes, most serious first. Any other code is reported as it is.
FAILURE_REASONS = {
    r"assertion\.(data|boxes|bmff)Hash\.": "the file was changed after it was signed",
    r".*\.mismatch": "the manifest was changed after it was signed",
    r"signingCredential\.ocsp\.revoked": "the certificate was revoked",
    r"signingCredential\.expired": "the certificate has expired",
}
UNTRUSTED_CODE = "signingCredential.untrusted"  # It does not make a manifest invalid.
# Patterns for the values that declare AI, by the suffix of their key in a manifest.
AI_VALUE_PATTERNS = {
    "igitalSourceType": AI_SOURCE_TYPES,
    "AISystemUsed": r"\S",
    "description": r"^(Generated with AI|AI Generated Image)$",  # Microsoft's, before C2PA 1.3.
}


class Validation(NamedTuple):
    """The outcome for one file. `declares_ai` covers all its manifests, valid or not."""

    credentials: ContentCredentials
    declares_ai: bool = False


@lru_cache(maxsize=4)  # The pages of a file share its manifest.
def validate_manifest(file: bytes, trust_anchors: str | None) -> Validation | None:
    """Validate the manifest embedded in `file`, or return None if there is none.

    Args:
        file: An image or a PDF.
        trust_anchors: PEM certificates. With None, `trusted` is None too.
    """
    import c2pa  # Importing it takes longer than validating several files.

    anchors = [{"trust_kind": "manifest", "trust_anchors": trust_anchors}] if trust_anchors else []
    untrusted = False if trust_anchors else None
    with c2pa.Context.from_dict(OFFLINE_SETTINGS | {"trust": {"anchors": anchors}}) as context:
        try:
            with c2pa.Reader(io.BytesIO(file), context=context) as reader:
                store = json.loads(reader.json())
        except c2pa.C2paError.ManifestNotFound, c2pa.C2paError.NotSupported:
            return None
        except c2pa.C2paError as error:
            if str(error).startswith("Remote"):  # The file only links to a manifest.
                return None
            reason = f"the manifest is unreadable ({decode_text(error)})"
            return Validation(ContentCredentials("invalid", None, untrusted, reason))
    signature = store["manifests"].get(store.get("active_manifest"), {}).get("signature_info", {})
    signer = decode_text(signature.get("issuer") or signature.get("common_name")) or None
    if (state := store.get("validation_state")) in ("Valid", "Trusted"):
        credentials = ContentCredentials("valid", signer, state == "Trusted" or untrusted)
    else:
        credentials = ContentCredentials("invalid", signer, untrusted, _describe_failure(store))
    return Validation(credentials, _contains_ai_declaration(store["manifests"]))


def _describe_failure(store: dict[str, Any]) -> str:
    codes = [status["code"] for status in store.get("validation_status", ())]
    for pattern, reason in FAILURE_REASONS.items():
        if any(re.match(pattern, code) for code in codes):
            return reason
    return next((decode_text(code) for code in codes if code != UNTRUSTED_CODE), "unknown")


def _contains_ai_declaration(value: Any, key: str = "") -> bool:
    if isinstance(value, dict):
        return any(_contains_ai_declaration(item, name) for name, item in value.items())
    if isinstance(value, list):
        return any(_contains_ai_declaration(item, key) for item in value)
    patterns = (pattern for suffix, pattern in AI_VALUE_PATTERNS.items() if key.endswith(suffix))
    return isinstance(value, str) and any(re.search(pattern, value) for pattern in patterns)
