"""Cache keys: SHA-256 over everything that decides a piece of KV."""

import hashlib


def scope_key(identity: str, tenant: str, salt: str) -> bytes:
    """The root of every key that one model, tenant and salt may share."""
    names = (name.encode(errors="surrogatepass") for name in (identity, tenant, salt))
    return _digest(b"scope", *names)


def encoding_key(scope: bytes, tokens_digest: bytes, offset: int = 0) -> bytes:
    """`offset` is where the tokens were encoded, for models with learned positions."""
    return _digest(b"encoding", scope, tokens_digest, b"%d" % offset)


def page_key(parent: bytes, tokens: bytes, positions: bytes, spans_before: bytes) -> bytes:
    """A page of private tokens. Its KV depends on all before it, shared spans included."""
    return _digest(b"page", parent, tokens, positions, spans_before)


def _digest(*fields: bytes) -> bytes:
    # Lengths keep ("ab", "c") apart from ("a", "bc").
    return hashlib.sha256(b"".join(b"%d:%b" % (len(field), field) for field in fields)).digest()
