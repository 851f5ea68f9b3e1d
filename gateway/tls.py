"""The server's TLS certificate, and how the command line trusts it."""

import logging
import re
import ssl
from pathlib import Path

from gateway.errors import YardError
from gateway.settings import Settings
from gateway.settings.values import HttpsAddress

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)
_REMEDY = "Give TLS_CERT a certificate chain and TLS_KEY its private key, both in PEM format"
_MAX_FILE_BYTES = 1024**2

log = logging.getLogger(__name__)


def uses_tls(settings: Settings) -> bool:
    return bool(settings.tls_cert) or isinstance(settings.address, HttpsAddress)


def server_context(settings: Settings) -> ssl.SSLContext | None:
    """None for plain HTTP. The context follows the files, so a renewed certificate needs no restart."""
    if not settings.tls_cert:
        if settings.tls_key or uses_tls(settings):
            given = "TLS_KEY is set" if settings.tls_key else "ADDRESS starts with https://"
            raise YardError("invalid_request", f"{given}, but TLS_CERT is not set", _REMEDY)
        return None
    return _Certificate(settings.tls_cert, settings.tls_key or settings.tls_cert).context


def client_context(certificate: Path | None) -> ssl.SSLContext:
    """Trusts exactly this certificate, under any host name, or else the system's authorities."""
    if not certificate:
        return ssl.create_default_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    # Only the first: the rest of a chain are authorities, which vouch for other servers too.
    first = _CERTIFICATE.search(_read("TLS_CERT", certificate))
    try:
        context.load_verify_locations(cadata=first[0] if first else "")
    except (ssl.SSLError, ValueError, TypeError):
        raise YardError("invalid_request", f"TLS_CERT: {certificate} holds no certificate", _REMEDY) from None
    return context


class _Certificate:
    def __init__(self, certificate: Path, key: Path) -> None:
        self._files = certificate, key
        self._stamps = self._read_stamps()
        self.context = _load(certificate, key)
        self.context.sni_callback = self._on_handshake

    def _read_stamps(self) -> list[tuple[int, int]]:
        try:
            return [(stat.st_ino, stat.st_ctime_ns) for stat in map(Path.stat, self._files)]
        except OSError:
            return []

    def _on_handshake(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        if (stamps := self._read_stamps()) != self._stamps:
            self._stamps = stamps
            try:
                self.context = _load(*self._files)
                log.info("the certificate in %s was loaded again", self._files[0])
            except YardError as error:
                log.warning("the old certificate stays in use: %s", error)
        connection.context = self.context


def _load(certificate: Path, key: Path) -> ssl.SSLContext:
    # OpenSSL's own error does not say which file is at fault.
    client_context(certificate)
    if "PRIVATE KEY-----" not in _read("TLS_KEY", key):
        raise YardError("invalid_request", f"TLS_KEY: {key} holds no private key", _REMEDY)

    def refuse_to_prompt() -> str:
        remedy = "Write a copy without one: `openssl pkey -in KEY -out COPY`"
        raise YardError("invalid_request", f"TLS_KEY: {key} is protected by a passphrase", remedy)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, refuse_to_prompt)
    except OSError as error:
        cause = f"The key in {key} cannot be used with the certificate in {certificate}: {error}"
        raise YardError("invalid_request", cause, _REMEDY) from None
    return context


def _read(name: str, path: Path) -> str:
    try:
        with path.open("rb") as file:
            return file.read(_MAX_FILE_BYTES).decode("latin-1")
    except OSError as error:
        cause = f"{name}: {path} cannot be read ({error.strerror})"
        raise YardError("invalid_request", cause, "Check the path, and this user's permissions") from None
