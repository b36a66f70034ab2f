"""Files at URLs. One that was downloaded earlier needs no connection."""

import functools
import logging
import os
import urllib.parse
from pathlib import Path
from typing import Any

from ultrajax import remote
from ultrajax.data.cache import digest, file_digest
from ultrajax.data.data_file import DataFile, local_file, unchanged
from ultrajax.errors import InputError, UltrajaxError
from ultrajax.files import atomic_path
from ultrajax.urls import REDACTED, redact_url

logger = logging.getLogger(__name__)

_SILENT_SECONDS = 60


def url_file(url: str, config_key: str, cache: Path, streaming: bool) -> DataFile:
    """Downloaded, unless it is streamed or the server says that the copy here is current."""
    address = _Address(url, config_key)
    folder = cache / "downloads" / digest(redact_url(url))
    if REDACTED in url:
        return local_file(_only_copy(folder, address), config_key, cache)._replace(
            name=address.name
        )
    if redact_url(url) != url:  # its query may also choose among files
        folder /= digest(url)
    copies = sorted(folder.glob("[!.]*"), key=os.path.getmtime)
    try:
        key, size = address.version(1 if copies else remote.FIRST_CONTACT_ATTEMPTS)
    except UltrajaxError as error:
        if not copies:
            raise
        logger.warning("%s Using the copy that was downloaded earlier.", error)
        return local_file(copies[-1], config_key, cache)._replace(name=address.name)
    # Without a version, only the whole file can show on resume that it is the same.
    if streaming and key and size and address.serves_ranges(size):
        return address.streamed(key, size)
    path = folder / (key or "unversioned")
    if key is None or not path.exists():
        download(url, path, config_key)
    return local_file(path, config_key, cache)._replace(name=address.name)


def download(url: str, path: Path, config_key: str) -> None:
    """Saves `url` as `path`, whole or not at all."""
    address = _Address(url, config_key, f", or put the file at {path} yourself")
    logger.info("Downloading %s", address.name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as scratch:
        fetch = functools.partial(_http().get_file, address.url, str(scratch))
        remote.retrying(fetch, address.name, address.refusal, remote.FIRST_CONTACT_ATTEMPTS)


class _Address:
    def __init__(self, url: str, config_key: str, advice: str = "") -> None:
        # A signature covers the URL as it is spelt, so only what cannot be sent is escaped.
        self.url = urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]|")
        self.name = redact_url(url).replace(f"{REDACTED}@", "").partition("?")[0].partition("#")[0]
        self.config_key, self._advice = config_key, advice

    def refusal(self, error: Exception) -> UltrajaxError:
        denied = remote.status_of(error) in (401, 403)
        advice = "Check its password or signature" if denied else "Check the address"
        message = f"{self.config_key}: cannot get {self.name}"
        return remote.refusal_for(error, message, advice + self._advice)

    def version(self, attempts: int) -> tuple[str | None, int | None]:
        """A name for the content, and its size, as far as the server tells them."""
        info = remote.retrying(lambda: _http().info(self.url), self.name, self.refusal, attempts)
        version = info.get("ETag") or info.get("Last-Modified")
        return version and digest(version, info["size"]), info["size"]

    def serves_ranges(self, size: int) -> bool:
        def probe() -> bool:
            with _http().open(self.url, size=size, cache_type="none") as file:
                file.seek(size - 1)
                try:
                    return bool(file.read(1))
                except ValueError:
                    return False

        return remote.retrying(probe, self.name, self.refusal, remote.FIRST_CONTACT_ATTEMPTS)

    def streamed(self, key: str, size: int) -> DataFile:
        def check() -> None:
            if self.version(remote.ATTEMPTS)[0] != key:
                raise InputError(f"{self.config_key}: {self.name} changed while it was being read.")

        opener = functools.partial(
            remote.open_remote, _http(), self.url, size, self.name, self.refusal
        )
        return DataFile(self.name, key, size, functools.partial(unchanged, opener, check))


def _only_copy(folder: Path, address: _Address) -> Path:
    """What a URL from a run's config.json stands for: the file that the whole URL gave."""
    copies = sorted(folder.glob("*/[!.]*"))
    if not copies or (len(copies) > 1 and len({*map(file_digest, copies)}) > 1):
        raise InputError(
            f"{address.config_key}: a run does not store the password or query of {address.name}."
            f" Give the whole URL again, as with --config.{address.config_key}=URL."
        )
    return copies[0]


def _http() -> Any:
    import aiohttp
    import fsspec

    logging.getLogger("fsspec.http").setLevel(logging.INFO)  # below that it logs whole URLs
    timeout = aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
    client = {"timeout": timeout, "trust_env": True, "headers": {"Accept-Encoding": "identity"}}
    return fsspec.filesystem("http", encoded=True, client_kwargs=client)
