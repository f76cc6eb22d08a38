import contextlib
import ssl

import pytest
from cryptography import x509


@pytest.fixture
def handshake():
    """The certificate that a context serves to a strict client which trusts `bundle`."""

    def shake(context, bundle, host="127.0.0.1"):
        trusting = ssl.create_default_context(cadata=bundle.decode())
        trusting.verify_flags |= ssl.VERIFY_X509_STRICT
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        client, server = trusting.wrap_bio(down, up, server_hostname=host), context.wrap_bio(up, down, server_side=True)
        for side in (client, server, client, server):
            with contextlib.suppress(ssl.SSLWantReadError):
                side.do_handshake()
        return x509.load_der_x509_certificate(client.getpeercert(binary_form=True))

    return shake
