"""Signs test files with generated certificates, and with no timestamp server."""

import io
from datetime import UTC, datetime, timedelta
from functools import cache

import c2pa
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from tfedge.imaging.provenance.credentials import OFFLINE_SETTINGS

SOURCE_TYPE_PREFIX = "http://cv.iptc.org/newscodes/digitalsourcetype/"
PEM = serialization.Encoding.PEM


@cache
def create_certificate(organization, issuer=None):
    """Return the key and certificate of a root, or of a signer under the root named `issuer`."""
    key, now, is_root = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC), not issuer
    issuer_key = key if is_root else create_certificate(issuer)[0]
    subject, issuer_name = (
        x509.Name.from_rfc4514_string(f"CN=Test,O={name}")
        for name in (organization, issuer or organization)
    )
    validity = now - timedelta(days=1), now + timedelta(days=1)
    builder = x509.CertificateBuilder(
        issuer_name, subject, key.public_key(), x509.random_serial_number(), *validity
    )
    extensions = [
        x509.BasicConstraints(ca=is_root, path_length=None),
        x509.KeyUsage(not is_root, *[False] * 4, is_root, *[False] * 3),
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()),
    ]
    if not is_root:
        extensions.append(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.EMAIL_PROTECTION]))
    for index, extension in enumerate(extensions):
        builder = builder.add_extension(extension, critical=index < 2)
    return key, builder.sign(issuer_key, hashes.SHA256())


def write_trust_list(path, *roots):
    path.write_bytes(b"".join(create_certificate(root)[1].public_bytes(PEM) for root in roots))
    return path


def sign_file(
    file, extension="jpg", source_type="digitalCapture", compress=False, remote_url=None, **action
):
    """Sign `file` as "Camera Maker", under "Root". `action` extends its c2pa.created action."""
    key, certificate = create_certificate("Camera Maker", "Root")
    private_key = key.private_bytes(
        PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    info = c2pa.C2paSignerInfo(b"es256", certificate.public_bytes(PEM), private_key, None)
    action |= {"action": "c2pa.created", "digitalSourceType": SOURCE_TYPE_PREFIX + source_type}
    manifest = {"assertions": [{"label": "c2pa.actions", "data": {"actions": [action]}}]}
    settings = OFFLINE_SETTINGS | {
        "core": OFFLINE_SETTINGS["core"] | {"prefer_compress_manifests": compress},
        "builder": {"thumbnail": {"enabled": False}},
    }
    with (
        c2pa.Context.from_dict(settings) as context,
        c2pa.Builder(manifest, context=context) as builder,
        c2pa.Signer.from_info(info) as signer,
    ):
        if remote_url:
            builder.set_no_embed()
            builder.set_remote_url(remote_url)
        builder.sign(signer, extension, io.BytesIO(file), output := io.BytesIO())
    return output.getvalue()
