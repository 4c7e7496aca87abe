"""What a failed request means: give up, try again, or wait as long as the server asks."""

import errno
import os
import re
import ssl
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from functools import lru_cache

import aiohttp

from wdsloader.errors import DataError
from wdsloader.storage import faults

# S3 answers 409 to one of two conditional writes that overlap.
RETRIED_STATUSES = {408, 409, 425, 429, 500, *range(502, 600)}


class Transient(Exception):
    """A failure that another attempt may not meet. `wait` is the seconds the server asked for."""

    def __init__(self, cause: str, wait: float = 0.0) -> None:
        super().__init__(cause)  # safe to show
        self.wait = wait


class Unsigned(Exception):
    """A request could not be given its credentials, for the reason in `__cause__`."""


def status_error(
    url: str, status: int, code: str = "", headers: Mapping[str, str] | None = None
) -> Exception:
    """`code` is S3's word for the error."""
    cause = f"HTTP {status} {code}".strip()
    if status in RETRIED_STATUSES or code == "RequestTimeout":
        return Transient(cause, _asked_wait(headers or {}))
    if status in (404, 410):
        return faults.fault(url, f"does not exist ({cause})", faults.Absent)
    if status in (401, 403):
        advice = "check the credentials and storage_options"
        return faults.fault(url, f"is forbidden ({cause}): {advice}", faults.Refused)
    return faults.fault(url, f"is refused by the server ({cause})", faults.Refused)


def _asked_wait(headers: Mapping[str, str]) -> float:
    """By `Retry-After`, or else by the quotas in `RateLimit` that are used up."""
    after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after):
        return float(after)
    if then := timestamp(after):  # by the server's own clock
        return then - (timestamp(headers.get("date", "")) or time.time())
    waits = [0.0]
    for quota in headers.get("ratelimit", "").split(","):
        if re.search(r";\s*r\s*=\s*0+\b", quota):
            waits += map(float, re.findall(r";\s*t\s*=\s*([0-9]+)", quota))
    return max(waits)


@lru_cache(maxsize=256)
def timestamp(date: str) -> float | None:
    try:
        return parsedate_to_datetime(date).timestamp()
    except (ValueError, OverflowError):
        return None


def verdict(url: str, error: BaseException, answered: bool) -> BaseException:
    """Any error as a `Transient` or a `DataError`. A library's own words may quote secrets.

    `answered` says that this server has taken the run's credentials before.
    """
    if isinstance(error, DataError | Transient):
        return error
    if isinstance(error, Unsigned) and error.__cause__:
        if not answered:
            return verdict(url, error.__cause__, answered)
        return Transient(f"its credentials can't be refreshed ({type(error.__cause__).__name__})")
    name = type(error).__name__
    kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
    if isinstance(error, FileNotFoundError):
        return faults.missing(url)
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden: "):  # by gcsfs
        return status_error(url, 403)
    status, headers = http_answer(error)
    if status >= 400:
        return status_error(url, status, s3_code(error), headers)
    if isinstance(error, ssl.SSLCertVerificationError):
        return faults.fault(url, "can't be reached: the server's TLS certificate is not trusted")
    if isinstance(error, aiohttp.InvalidURL | aiohttp.TooManyRedirects):
        return faults.fault(url, f"is not a usable URL ({name})")
    if isinstance(error, OSError) and error.errno != errno.EINVAL:
        known = error.errno in errno.errorcode and not isinstance(error, ssl.SSLError)
        return Transient(os.strerror(error.errno or 0) if known else name)
    if isinstance(error, aiohttp.ClientPayloadError):
        return Transient("the response was cut short")
    if isinstance(error, aiohttp.ClientError) or re.search("Connect|Timeout|Transport", kinds):
        return Transient(name)
    if answered and re.search("Credential|Token|Refresh", kinds):  # in a listing or a write
        return Transient(f"its credentials can't be refreshed ({name})")
    shown = ": ".join([name, *re.findall(r"unexpected keyword argument '\w+'", str(error))])
    return faults.fault(url, f"can't be used ({shown}): check storage_options")


def http_answer(error: BaseException) -> tuple[int, Mapping[str, str]]:
    """The status and headers behind an error of s3fs, gcsfs or the Hub's client, or 0."""
    if answer := _s3_answer(error).get("ResponseMetadata"):
        return answer.get("HTTPStatusCode", 0), answer.get("HTTPHeaders", {})
    if isinstance(error, aiohttp.ClientResponseError):  # such as a proxy's refusal
        return error.status, error.headers or {}
    response = getattr(error, "response", None)
    status = getattr(error, "code", None) or getattr(response, "status_code", None)
    if not isinstance(status, int):
        status = 0
    return status, getattr(response, "headers", {})


def _s3_answer(error: BaseException) -> dict[str, dict]:
    response = getattr(error.__cause__ or error, "response", None)  # s3fs wraps botocore's
    return response if isinstance(response, dict) else {}


def s3_code(error: BaseException) -> str:
    code = str(_s3_answer(error).get("Error", {}).get("Code", ""))
    return code if code.isalpha() else ""
