"""The certificates of a server that has only its token. Import this module only where it is needed.

The token's key is an authority, and it signs a certificate for whichever host a client asks for.
Nobody hands the authority's certificate out: each client makes its own around the public key, which
works because TLS libraries take an authority's key on trust and ignore its signature.
"""

import datetime
import ipaddress
import re
from collections.abc import Sequence

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from ctrlplane._schema import tokens
from ctrlplane._schema.addresses import canonical, without_zone

# The name is the same for every token, so a client can tell a wrong token from a foreign authority.
_AUTHORITY = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "meshrdma control plane")])
_SERVER = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "meshrdma server")])
_AUTHORITY_DATES = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 12, 31)
_MARGIN = datetime.timedelta(days=365)  # Apple's systems refuse a span of over 825 days.
_HOST_NAME = re.compile(r"(?=.{1,253}$)[\w-]{1,63}(\.[\w-]{1,63})*", re.ASCII)


def server_certificate(key: ec.EllipticCurvePrivateKey, host: str) -> str:
    """Return the PEM certificate that the server shows to a client that has asked for `host`."""
    now, public = datetime.datetime.now(datetime.UTC), key.public_key()
    return _signed(
        _builder(_SERVER, public, now - _MARGIN, now + _MARGIN)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(public), critical=False)
        .add_extension(x509.SubjectAlternativeName([_name_of(host)]), critical=False),
        key,
    )


def authority_for_client(token: str | None) -> str:
    """Return the PEM authority that our client trusts. Without a token, no server has its key.

    It has no key identifier, so that OpenSSL tries it on the server of another token too, and
    reports a bad signature.
    """
    key = ec.generate_private_key(ec.SECP256R1())
    return _signed(_authority(key.public_key() if token is None else _public_key(token)), key)


def authority_for_hosts(token: str, hosts: Sequence[str]) -> str:
    """Return a PEM authority for other programs, which can vouch for `hosts` and nothing else."""
    names = [_name_of(host) for host in hosts]
    domains = [it.value for it in names if isinstance(it, x509.DNSName)]
    networks = [ipaddress.ip_network(it.value) for it in names if isinstance(it, x509.IPAddress)]
    # A kind of name that is not listed would be unrestricted, and a domain includes those below it.
    permitted: list[x509.GeneralName] = [
        *map(x509.DNSName, domains or ["invalid"]),
        *map(x509.IPAddress, networks or [ipaddress.ip_network("0.0.0.0/32")]),
    ]
    leaves = [it for it in domains if not any(other.endswith(f".{it}") for other in domains)]
    excluded = [x509.DNSName(f".{it}") for it in leaves]
    public = _public_key(token)
    is_scoped = tokens.grant_of(token) is not None
    return _signed(
        _authority(public)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
        .add_extension(x509.NameConstraints(permitted, excluded or None), critical=True),
        ec.generate_private_key(ec.SECP256R1()) if is_scoped else tokens.server_private_key(token),
    )


def _authority(public: ec.EllipticCurvePublicKey) -> x509.CertificateBuilder:
    only_signs_certificates = x509.KeyUsage(
        key_cert_sign=True,
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        _builder(_AUTHORITY, public, *_AUTHORITY_DATES)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(only_signs_certificates, critical=True)
    )


def _builder(
    subject: x509.Name,
    public: ec.EllipticCurvePublicKey,
    start: datetime.datetime,
    end: datetime.datetime,
) -> x509.CertificateBuilder:
    builder = x509.CertificateBuilder(
        _AUTHORITY, subject, public, x509.random_serial_number(), start, end
    )
    purposes = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    return builder.add_extension(purposes, critical=False)


def _signed(builder: x509.CertificateBuilder, key: ec.EllipticCurvePrivateKey) -> str:
    return builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM).decode()


def _public_key(token: str) -> ec.EllipticCurvePublicKey:
    point = tokens.server_public_key(token)
    return ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point)


def _name_of(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(without_zone(canonical(host))))
    except ValueError:
        if not _HOST_NAME.fullmatch(name := host.removesuffix(".").lower()):
            raise ValueError(
                f"{host!r} is not a host name or an IP address; leave out any scheme and port"
            ) from None
        return x509.DNSName(name)
