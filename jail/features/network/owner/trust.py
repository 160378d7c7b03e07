"""The proxy as a TLS client: it trusts the authorities that the jail is given, and no others."""

import ssl

from jail.features.network.owner.connector import Refused
from jail.features.network.owner.streams import Stream, TlsStream
from jail.policy.hosts import Destination
from jail.threads import in_thread


class Trust:
    def __init__(self, bundle: str) -> None:
        self._bundle = bundle
        self._context: ssl.SSLContext | None = None  # Slow to make, and most jails never need it.

    def load(self) -> ssl.SSLContext:
        if self._bundle:
            self._context = ssl.create_default_context(cadata=self._bundle)
        else:  # create_default_context would load OpenSSL's own store, which nobody checked.
            self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        return self._context

    async def handshake(self, destination: Destination, far: Stream) -> TlsStream:
        """Raises Refused unless the server proves to be `destination`."""
        verified = TlsStream(far, self._context or await in_thread(self.load), destination.host)
        try:
            await verified.handshake()
        except ssl.SSLCertVerificationError as error:
            rule = f"its certificate is not trusted ({error.verify_message})"
            raise Refused(destination, rule, "name its CA in SSL_CERT_FILE") from None
        return verified
