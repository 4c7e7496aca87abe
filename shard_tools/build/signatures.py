"""Keeps the signatures and passwords in an input's URLs out of all that `build` stores or says."""

import re
from urllib.parse import parse_qsl

from wdsloader.storage import redact

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://[^\s\"'<>\\]+")
_SECRET_NAME = re.compile(
    r"sig|token|key|secret|cred|auth|pass|expir|policy|mac|hash|session|x-amz|x-goog|^(s|se|st)$",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(r"(?=.*\d)[\w+/=~.-]{16,}")


def unsigned(text: str) -> str:
    """Each URL loses its password, and its query if that may hold a secret. `?id=7` stays."""
    return _URL.sub(_without_secrets, text) if "://" in text else text


def _without_secrets(url: re.Match[str]) -> str:
    address, mark, query = url[0].partition("?")
    for name, value in parse_qsl(query, keep_blank_values=True):
        if _SECRET_NAME.search(name) or _SECRET_VALUE.fullmatch(value or name):
            return redact(address)
    return redact(address) + mark + query
