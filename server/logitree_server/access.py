"""Who may call what."""

import hmac

from logitree.core.errors import UnauthorizedError


def check_key(key: str | None, authorization: bytes) -> None:
    scheme, _, given = authorization.partition(b" ")
    if key and not (
        hmac.compare_digest(given.strip(), key.encode()) and scheme.lower() == b"bearer"
    ):
        raise UnauthorizedError("the API key is missing or wrong: send `Authorization: Bearer KEY`")
