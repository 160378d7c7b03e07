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

    def _load(self) -> ssl.SSLContext:
        if self._bundle:
            context = ssl.create_default_context(cadata=self._bundle)
        else:  # create_default_context would load OpenSSL's own store, which nobody checked.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # As curl has it. Python 3.13 would refuse the authorities of many companies' proxies.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        self._context = context
        return context

    async def handshake(self, destination: Destination, far: Stream) -> TlsStream:
        """Raises Refused unless the server proves to be `destination`."""
        verified = TlsStream(far, self._context or await in_thread(self._load), destination.host)
        try:
            await verified.handshake()
        except ssl.SSLCertVerificationError as error:
            rule = f"its certificate is not trusted ({error.verify_message})"
            raise Refused(destination, rule, "name its CA in SSL_CERT_FILE") from None
        return verified
