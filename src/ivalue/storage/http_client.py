"""HTTP requests on the session of fsspec, whose own calls hide the status and the headers."""

from __future__ import annotations

import os
import re
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import Any, Self

import aiohttp
import fsspec
import yarl
from fsspec.asyn import sync

from ivalue.errors import MissingFileError, RemoteError
from ivalue.storage.retrying import TransientError
from ivalue.storage.urls import describe_failure

# aiohttp's default bounds the whole request, which a large file on a slow line would exceed.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)
_BUFFER = 64 << 10  # each connection holds a few times this, beside the tensors
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_ERRORS = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, TimeoutError)
_CONTENT_RANGE = re.compile(r"bytes (\d{1,18})-\d+/(\d{1,18})")
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class Client:
    """Makes requests with the caller's options, from any thread."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options, self._process = options, 0

    def run(self, step: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        """Run a coroutine on fsspec's loop. Its errors lose the URLs and headers that they hold."""
        if self._process != os.getpid():  # a session does not survive a fork
            self._system, self._process = fsspec.filesystem("http", **self._options), os.getpid()
        try:
            return sync(self._system.loop, step, *arguments)
        except (aiohttp.ClientError, TimeoutError, ValueError, TypeError) as error:
            cause = describe_failure(error, self._options)
            if isinstance(error, _TRANSIENT_ERRORS) and not isinstance(
                error, aiohttp.ClientSSLError
            ):
                raise TransientError(cause) from None
            raise RemoteError(cause) from None

    async def _send(self, url: str, headers: Mapping[str, str]) -> Any:
        options = self._system.kwargs | {"auto_decompress": False, "read_bufsize": _BUFFER}
        options["headers"] = {**options.get("headers", {}), **headers}
        if "timeout" not in self._system.client_kwargs:
            options.setdefault("timeout", _TIMEOUT)
        # To spell a valid URL anew could break its signature.
        is_encoded = re.fullmatch(r"([!$&-;=?-\[\]_a-z~]|%[0-9a-fA-F]{2})*", url) is not None
        session = await self._system.set_session()
        return await session.get(yarl.URL(url, encoded=is_encoded), **options)

    def get(self, url: str, offset: int = 0, count: int | None = None) -> Response:
        """Ask for a range, or without `count` for everything."""
        headers = {"Accept-Encoding": "identity"}
        if count is not None:
            headers["Range"] = f"bytes={offset}-{offset + count - 1}"
        response = Response(self, self.run(self._send, url, headers))
        if response.status in (200, 206, 416):
            return response
        response.close()
        cause = f"the server answered {response.status} {_PHRASES.get(response.status, '')}".strip()
        if response.status in _TRANSIENT_STATUSES:
            pause = response.headers.get("Retry-After", "")
            raise TransientError(cause, float(pause) if pause.isdecimal() else 0)
        if response.status in (401, 403):
            cause += "; pass a token in storage_options, or use a URL that is signed"
        raise (MissingFileError if response.status in (404, 410) else RemoteError)(cause)


class Response:
    """An answer whose body is still to be read. Close it."""

    def __init__(self, client: Client, answer: Any) -> None:
        self._client, self._answer = client, answer
        self.status: int = answer.status
        self.headers: Mapping[str, str] = answer.headers
        self.path: str = answer.url.path
        """After any redirects."""
        self.is_html: bool = answer.content_type == "text/html"
        self.version = self.headers.get("ETag") or self.headers.get("Last-Modified")
        self.position = 0
        """Of the next byte of the body, in the file."""
        self.file_size: int | None = answer.content_length if self.status == 200 else None
        if self.status == 206 and (
            found := _CONTENT_RANGE.fullmatch(self.headers.get("Content-Range", ""))
        ):
            self.position, self.file_size = map(int, found.groups())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def _fill(self, target: memoryview) -> None:
        while target and (data := await self._answer.content.read(len(target))):
            target[: len(data)] = data
            target = target[len(data) :]
            self.position += len(data)

    def read_into(self, target: memoryview) -> int:
        """Fill `target` as far as the body goes. Bytes that came before a failure count."""
        start = self.position
        try:
            self._client.run(self._fill, target)
        except TransientError:
            if self.position == start:
                raise
        return self.position - start

    async def _release(self) -> None:
        self._answer.release()

    def close(self) -> None:
        self._client.run(self._release)
