"""Making and reading keys and X.509 certificates. Times and lifetimes are in seconds."""

import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from cryptography import exceptions, x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509 import oid

BACKDATE = 3600  # The API server's clock may be behind ours.


class Pair(NamedTuple):
    """A certificate and its private key, in PEM."""

    certificate: bytes
    key: bytes


def authority(now: float, lifetime: float) -> Pair:
    key = ec.generate_private_key(ec.SECP256R1())
    # Two CAs share a bundle during a rotation, and OpenSSL tells issuers apart by name.
    name = _name(f"gpuguard-ca-{x509.random_serial_number():x}"[:28])
    certificate = (
        _builder(name, name, key, now, now + lifetime)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_key_usage(signs_certificates=True), critical=True)
        .sign(key, hashes.SHA256())
    )
    return _pair(certificate, key)


def serving(ca: Pair, hosts: Iterable[str], now: float, lifetime: float) -> Pair:
    issuer, issuer_key = x509.load_pem_x509_certificate(ca.certificate), _private_key(ca.key)
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _builder(_name("gpuguard-webhook"), issuer.subject, key, now, min(now + lifetime, expiry(issuer)))
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(_key_usage(signs_certificates=False), critical=True)
        .add_extension(x509.ExtendedKeyUsage([oid.ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectAlternativeName(map(general_name, sorted(set(hosts)))), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), critical=False)
        .sign(issuer_key, hashes.SHA256())
    )
    return _pair(certificate, key)


def general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.lower())


def read(pem: bytes) -> list[x509.Certificate]:
    """The certificates in `pem`; none if it is damaged."""
    try:
        return x509.load_pem_x509_certificates(pem)
    except (ValueError, x509.InvalidVersion):
        return []


def write(*certificates: x509.Certificate) -> bytes:
    return b"".join(certificate.public_bytes(serialization.Encoding.PEM) for certificate in certificates)


def hosts(certificate: x509.Certificate) -> list[str]:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return []
    return [*names.get_values_for_type(x509.DNSName), *map(str, names.get_values_for_type(x509.IPAddress))]


def issued(certificate: x509.Certificate) -> float:
    return certificate.not_valid_before_utc.timestamp() + BACKDATE


def expiry(certificate: x509.Certificate) -> float:
    return certificate.not_valid_after_utc.timestamp()


def is_current(certificate: x509.Certificate, now: float) -> bool:
    return certificate.not_valid_before_utc.timestamp() <= now < expiry(certificate)


def has_key(certificate: x509.Certificate, key: bytes) -> bool:
    try:
        return _private_key(key).public_key() == certificate.public_key()
    except (ValueError, TypeError, exceptions.UnsupportedAlgorithm):
        return False


def is_signed_by(certificate: x509.Certificate, authorities: Iterable[x509.Certificate]) -> bool:
    for issuer in authorities:
        try:
            certificate.verify_directly_issued_by(issuer)
        except (ValueError, TypeError, exceptions.InvalidSignature):
            continue
        return True
    return False


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, now: float, end: float
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(datetime.fromtimestamp(now - BACKDATE, UTC))
        .not_valid_after(datetime.fromtimestamp(end, UTC))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])


def _key_usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs_certificates,
        crl_sign=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


def _private_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem, None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise TypeError("not an elliptic curve key")
    return key


def _pair(certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> Pair:
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Pair(write(certificate), pem)
