"""Folders for `--link-tls`."""

import trustme

AUTHORITY = trustme.CA()


def tls_folder(folder, issuer=AUTHORITY, name="affix", others=(), **validity):
    """It trusts `AUTHORITY`, whoever issued its certificate."""
    folder.mkdir(exist_ok=True)
    certificate = issuer.issue_cert(name, *others, **validity)
    certificate.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    certificate.private_key_pem.write_to_path(folder / "tls.key")
    AUTHORITY.cert_pem.write_to_path(folder / "ca.crt")
    return folder
