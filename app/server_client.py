"""The HTTP client with which commands such as `check` and `doctor` call a running server."""

import re
from typing import Any

import httpx

from engine.errors import ConfigError


class RemoteError(ConfigError):
    """A server cannot be reached, or has refused a call. The message is written for the user."""


def base_url(url: str) -> str:
    """A server's address, from any of its URLs that a user is likely to paste."""
    base = (url if "://" in url else f"http://{url}").strip().rstrip("/")
    try:
        parsed = httpx.URL(base)
        valid = parsed.scheme in ("http", "https") and parsed.host and 0 <= (parsed.port or 0) < 1 << 16
    except (httpx.InvalidURL, ValueError):
        valid = False
    if not valid:
        raise RemoteError(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000.")
    return re.sub(r"(?<!/)(/v1(/models|(/chat)?/completions)?|/stats|/dashboard|/doctor|/metrics)$", "", base)


def key_headers(api_key: str | None) -> dict[str, str]:
    key = (api_key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise RemoteError("The API key has a character that is not printable ASCII.")
    return {"Authorization": f"Bearer {key}"} if key else {}


class ServerClient:
    def __init__(self, url: str, api_key: str | None) -> None:
        self._base, self._headers = base_url(url), key_headers(api_key)

    def stats(self) -> dict[str, Any]:
        stats = self.call("/stats")
        if not {"speculation", "replicas", "recent"} <= stats.keys():
            raise RemoteError(f"{self._base} is not an Outrider server.")
        return stats

    def call(self, route: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        url = self._base + route
        try:
            response = httpx.request(
                "POST" if body else "GET", url, json=body, headers=self._headers, timeout=1800 if body else 30
            )
            if response.status_code == 401:
                raise RemoteError(f"{url} needs the right key, in --api-key or OUTRIDER_API_KEY.")
            if response.status_code == 404 and not body:
                raise RemoteError(f"{url} was not found. For another engine, give `outrider doctor` its log.")
            if response.is_error:
                raise RemoteError(f"{url} answered {response.status_code}: {response.text[:300]}")
            return dict(response.json())
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise RemoteError(f"Cannot reach {url}: {str(error) or type(error).__name__}") from None
        except (ValueError, TypeError):
            raise RemoteError(f"{self._base} is not an Outrider server.") from None
