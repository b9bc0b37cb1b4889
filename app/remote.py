"""The commands' way to a running Outrider."""

from typing import Any

import httpx


class RemoteError(Exception):
    """Its message is written for the user."""


class Remote:
    def __init__(self, url: str, api_key: str | None) -> None:
        self._base = (url if "://" in url else f"http://{url}").rstrip("/")
        for route in ("/v1", "/stats", "/dashboard"):
            self._base = self._base.removesuffix(route)
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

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
            raise RemoteError(f"Cannot reach {url}: {error or type(error).__name__}") from None
        except (ValueError, TypeError):
            raise RemoteError(f"{self._base} is not an Outrider server.") from None
