"""Files and folders behind http:// and https://."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from html.parser import HTMLParser
from urllib.parse import quote, unquote, urljoin, urlsplit

from ivalue import limits
from ivalue.errors import Error, MissingFileError, RemoteError
from ivalue.storage.folders import Entry, Folder, steps_of
from ivalue.storage.http_client import Client, Response
from ivalue.storage.media import Disk
from ivalue.storage.remote import EDGE, Receive, Transport
from ivalue.storage.retrying import CONNECTIONS, TransientError, changed, retried
from ivalue.storage.source import Source, remote_source, source_in_memory
from ivalue.storage.urls import redacted

_STEP = 1 << 20
_SAMPLE = 4 << 10


class _Download:
    """One range of a file, which is asked for again from where a connection dropped."""

    def __init__(self, transport: _HttpTransport, offset: int, count: int) -> None:
        self._transport, self._offset, self._end = transport, offset, offset + count
        self._response: Response | None = None

    def receive(self, target: memoryview) -> None:
        while target:
            count = retried(partial(self._attempt, target))
            target, self._offset = target[count:], self._offset + count

    def _attempt(self, target: memoryview) -> int:
        try:
            if self._response is None:
                self._response = self._transport.get(self._offset, self._end - self._offset)
            # A server that served one range may still send the whole file for another.
            while (early := self._offset - self._response.position) > 0:
                _read_some(self._response, memoryview(bytearray(min(early, _STEP))))
            return _read_some(self._response, target)
        except TransientError:
            self.close()
            raise

    def close(self) -> None:
        response, self._response = self._response, None
        if response is not None:
            response.close()


def _read_some(response: Response, target: memoryview) -> int:
    if not (count := response.read_into(target)):
        raise TransientError("the server sent fewer bytes than were asked for")
    return count


class _HttpTransport(Transport):
    """Holds each answer to the size and the version that the first one gave."""

    connections = CONNECTIONS

    def __init__(self, client: Client, url: str, size: int, version: str | None) -> None:
        self._client, self._url, self._size, self._version = client, url, size, version
        self._first_sample = b""

    def get(self, offset: int, count: int) -> Response:
        with ExitStack() as on_failure:
            response = on_failure.enter_context(self._client.get(self._url, offset, count))
            size = response.file_size
            if response.status == 416 or size not in (None, self._size):
                raise changed()
            if response.version != self._version:
                raise changed()
            if response.position > offset or (response.status == 206 and size is None):
                raise RemoteError("the server sent another range than the one that was asked for")
            on_failure.pop_all()
        return response

    @contextmanager
    def request(self, offset: int, count: int) -> Iterator[Receive]:
        with closing(_Download(self, offset, count)) as download:
            yield download.receive

    def watch(self, source: Source) -> None:
        """Where the server names no version, the last bytes of the file have to serve as one."""
        if self._version is None and source.size > EDGE:
            self._first_sample = source.read(source.size - _SAMPLE, _SAMPLE)

    def confirm(self) -> None:
        if self._first_sample:
            with self.request(self._size - _SAMPLE, _SAMPLE) as receive:
                receive(memoryview(sample := bytearray(_SAMPLE)))
            if sample != self._first_sample:
                raise changed()


def _downloaded(response: Response, name: str) -> Source:
    """Keep a whole answer in a temporary file that has no name, and so is never left behind."""
    with ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile())
        buffer = memoryview(bytearray(_STEP))
        while count := response.read_into(buffer):
            file.write(buffer[:count])
        file.flush()
        source = Source(Disk(file, size := file.tell()), 0, size, name)
        source.release = lambda source: file.close()
        on_failure.pop_all()
    return source


def _first_answer(client: Client, url: str) -> tuple[Source, bool]:
    """Return the content of a URL, and whether it is the page that lists a folder."""
    name = redacted(url)
    with client.get(url, 0, EDGE) as response:
        path = unquote(urlsplit(url).path).rstrip("/")
        is_listing = response.is_html and response.path == path + "/"
        if response.status == 416:
            return source_in_memory(b"", name), False
        if response.status == 200:
            return _downloaded(response, name), is_listing
        if response.file_size is not None and not response.position:
            room = memoryview(bytearray(min(EDGE, response.file_size)))
            head = bytes(room[: response.read_into(room)])
            transport = _HttpTransport(client, url, response.file_size, response.version)
            source = remote_source(transport, response.file_size, name, head)
            transport.watch(source)
            return source, is_listing
    with client.get(url) as response:  # its ranges are of no use without the size
        return _downloaded(response, name), is_listing


def _fetch(client: Client, url: str) -> tuple[Source, bool]:
    try:
        source, is_listing = retried(partial(_first_answer, client, url))
    except Error as error:
        raise error.within(redacted(url)) from None
    source.parent = partial(HttpFolder, client, url, urlsplit(url).path.rpartition("/")[0])
    return source, is_listing


def locate_http(url: str, client: Client) -> Source | Folder:
    """Open a file, or a folder if the server answers with a page for one."""
    url = url.partition("#")[0]
    source, is_listing = _fetch(client, url)
    if not is_listing:
        return source
    source.close()
    return HttpFolder(client, url, urlsplit(url).path)


class _Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.targets: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [text for key, text in attrs if (tag, key) == ("a", "href") and text]


class HttpFolder(Folder):
    """The URLs under `path`, with the host and the query of `url`, which may grant access."""

    def __init__(self, client: Client, url: str, path: str) -> None:
        self._client, self._parts = client, urlsplit(url)._replace(path=path.rstrip("/") + "/")
        self.name = redacted(self._parts.geturl())

    def _path_of(self, name: str) -> str:
        return self._parts.path + quote("/".join(steps_of(name)))

    def entries(self) -> list[Entry]:
        source, is_listing = _fetch(self._client, self._parts.geturl())
        with source:
            if not is_listing:
                raise MissingFileError("the server does not list this folder; name a file in it")
            limits.current().check("source_bytes", source.size, "the page that lists the folder")
            links = _Links(source.read(0, source.size).decode(errors="replace")).targets
        prefix, found = unquote(self.name), set[Entry]()
        for link in links:
            try:
                target = unquote(redacted(urljoin(self.name, link)))
            except ValueError:
                continue
            name, slash, rest = target.removeprefix(prefix).partition("/")
            if target.startswith(prefix) and name not in ("", ".", "..") and not rest:
                found.add(Entry(name, "folder" if slash else "file"))
        return sorted(found)

    def open(self, name: str) -> Source:
        return _fetch(self._client, self._parts._replace(path=self._path_of(name)).geturl())[0]

    def child(self, name: str) -> Folder:
        return HttpFolder(self._client, self._parts.geturl(), self._path_of(name))
