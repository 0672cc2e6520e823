"""A private authority, and a certificate from it for 127.0.0.1."""

import trustme


class Certificates:
    def __init__(self, folder):
        self.authority, self.cert, self.key = (folder / f"{n}.pem" for n in ("ca", "cert", "key"))
        authority = trustme.CA()
        issued = authority.issue_cert("127.0.0.1")
        authority.cert_pem.write_to_path(self.authority)
        issued.cert_chain_pems[0].write_to_path(self.cert)
        issued.private_key_pem.write_to_path(self.key)
