"""Reading a GeoTIFF at a URL through GDAL's virtual file systems, with timeouts and retries."""

import os
import re
import time
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import quote

from roadseg.errors import DataError

Result = TypeVar("Result")

TIMEOUT_S = 15
RETRY_DELAYS_S = (0.25, 0.5, 1, 2)
_URL = re.compile(r"([a-z][a-z0-9+.-]+)://(.*)", re.IGNORECASE | re.DOTALL)
_PATH_PREFIXES = ("/vsicurl/", "/vsis3/")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|\?\S*")  # the user information and the query string
_PERMANENT_FAILURE = re.compile(r"response code: 4(?!08|29)\d\d|not exist|access ?denied|range downloading", re.I)


class RemoteReadError(DataError):
    """A request failed, or its response is not the expected part of a GeoTIFF."""


def is_url(text: str) -> bool:
    """Return whether `text` starts with a URL scheme."""
    return bool(_URL.fullmatch(text))


def convert_url_to_gdal_path(url: str) -> str:
    """Return the path at which GDAL reads `url`.

    Raises:
        DataError: The scheme is not http, https or s3.
    """
    scheme, _, remainder = url.strip().partition("://")
    if scheme.lower() == "s3":
        return f"/vsis3/{remainder}"
    if scheme.lower() not in ("http", "https"):
        raise DataError(f"{redact_path(url)} has the scheme {scheme}, expected http, https or s3; download the file")
    remainder = remainder.partition("#")[0]
    return f"/vsicurl/{scheme.lower()}://{quote(remainder, safe='%/:=&?~+!$,;@()*[]')}"


def is_remote(path: str) -> bool:
    """Return whether `path` is a result of `convert_url_to_gdal_path`."""
    return path.startswith(_PATH_PREFIXES)


def redact_path(text: str) -> str:
    """Convert the remote paths in `text` to URLs without credentials, as messages and digests use them."""
    text = text.replace("/vsicurl/", "").replace("/vsis3/", "s3://")
    return _URL_CREDENTIALS.sub("", text) if "://" in text else text


def get_remote_options() -> dict[str, str]:
    """Return the GDAL options for opening and reading a remote file."""
    return {
        "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",  # request neither a listing nor sidecars
        "GDAL_HTTP_CONNECTTIMEOUT": str(TIMEOUT_S),
        # Unlike GDAL_HTTP_TIMEOUT, these two end a stalled transfer without limiting a slow one.
        "GDAL_HTTP_LOW_SPEED_TIME": str(TIMEOUT_S),
        "GDAL_HTTP_LOW_SPEED_LIMIT": "100",
        "GDAL_HTTP_MAX_RETRY": "2",
        "GDAL_HTTP_RETRY_DELAY": str(RETRY_DELAYS_S[0]),
        "GDAL_HTTP_MULTIRANGE": "SERIAL",  # parallel requests bypass the cache that the handles of a file share
        "CPL_VSIL_CURL_CACHE_SIZE": str(64 * 2**20),
        "CPL_VSIL_CURL_NON_CACHED": "/vsi",  # closing a file discards its cached responses, including truncated ones
        # If it has no credentials for a signature, GDAL requests them from the cloud's metadata service.
        "AWS_NO_SIGN_REQUEST": "NO" if os.environ.get("AWS_SECRET_ACCESS_KEY") else "YES",
    }


def create_remote_error(name: str, reason: str) -> RemoteReadError:
    """Return the error for GDAL's `reason` why the remote raster `name` cannot be read."""
    advice = "check the URL, the connection and your access to it, and that it is a complete GeoTIFF"
    return RemoteReadError(f"{redact_path(name)} cannot be read; {advice} ({redact_path(reason)})")


def call_with_retries(function: Callable[[], Result], reset: Callable[[], object] = lambda: None) -> Result:
    """Return `function()`. After a `RemoteReadError` that may be transient, wait, call `reset`, and try again.

    GDAL retries some status codes itself, but not a truncated response.
    """
    for delay_s in RETRY_DELAYS_S:
        try:
            return function()
        except RemoteReadError as error:
            if _PERMANENT_FAILURE.search(str(error)):
                raise
        time.sleep(delay_s)
        reset()
    return function()
