"""A Hugging Face Hub for datasets on a loopback port, and files laid out as the real ones are.

    with HubStandIn(folder) as hub:
        hub.add_corpus("c4", texts)
        subprocess.run(command, env=os.environ | hub.environment)

It limits requests as https://huggingface.co/docs/hub/rate-limits says for an anonymous address, and
lists 1,000 entries a page. It serves no models: a Hub tokenizer must already be in the Hub's cache.
"""

import collections
import csv
import hashlib
import http.server
import io
import json
import os
import re
import shutil
import urllib.parse
from typing import ClassVar

import pyarrow as pa
import pyarrow.parquet as pq

from tests.loopback import LoopbackServer

RATE_LIMITS = {"api": 500, "resolvers": 3000}  # requests in a window of five minutes
_PAGE = 1000

# name -> repository, training files, validation files
CORPORA = {
    "c4": (
        "allenai/c4",
        [f"en/c4-train.{index:05d}-of-01024.json.gz" for index in range(3)],
        ["en/c4-validation.00000-of-00008.json.gz"],
    ),
    "wikipedia": (
        "wikimedia/wikipedia",
        [f"20231101.en/train-{index:05d}-of-00041.parquet" for index in range(3)],
        [],
    ),
    "wikitext": (
        "Salesforce/wikitext",
        ["wikitext-2-raw-v1/train-00000-of-00001.parquet"],
        ["wikitext-2-raw-v1/validation-00000-of-00001.parquet"],
    ),
    "wikitext-103": (
        "Salesforce/wikitext",
        [f"wikitext-103-raw-v1/train-{index:05d}-of-00002.parquet" for index in range(2)],
        ["wikitext-103-raw-v1/validation-00000-of-00001.parquet"],
    ),
    "openwebtext": (
        "Skylion007/openwebtext",
        [f"plain_text/train-{index:05d}-of-00080.parquet" for index in range(3)],
        [],
    ),
    "fineweb-edu": (
        "HuggingFaceFW/fineweb-edu",
        [f"sample/10BT/{index:03d}_00000.parquet" for index in range(3)],
        [],
    ),
    "pile-unc": (
        "monology/pile-uncopyrighted",
        [f"train/{index:02d}.jsonl.zst" for index in range(3)],
        ["val.jsonl.zst"],
    ),
}


def file_bytes(name, records):
    """Records (dicts) in the format and compression that a file's name stands for."""
    stem, _, extension = name.rpartition(".")
    if codec := {"gz": "gzip", "zst": "zstd"}.get(extension):
        return pa.compress(file_bytes(stem, records), codec, asbytes=True)
    if extension == "parquet":
        sink = io.BytesIO()
        pq.write_table(pa.Table.from_pylist(records), sink, row_group_size=len(records) // 3 + 1)
        return sink.getvalue()
    if extension in ("csv", "tsv"):
        text = io.StringIO()
        delimiter = "," if extension == "csv" else "\t"
        writer = csv.DictWriter(text, list(records[0]), delimiter=delimiter, lineterminator="\n")
        writer.writeheader()
        writer.writerows(records)
        return text.getvalue().encode()
    lines = (record["text"] if extension == "txt" else json.dumps(record) for record in records)
    return "".join(f"{line}\n" for line in lines).encode()


class HubStandIn(LoopbackServer):
    """Serves `root`/OWNER/NAME/PATH as dataset repositories, and `root`/PATH at /files/PATH."""

    def __init__(self, root):
        super().__init__(_Handler)
        self.root = root
        self.environment = {"HF_ENDPOINT": self.url, "HF_TOKEN": "anonymous"}
        self.token = None  # if set, requests without it are refused
        self.faults = []  # for the next GETs of files: an HTTP status, or "cut"
        self.redirect = None  # if set, files are fetched from the stand-in at this URL
        self.downloads = []  # (path, first byte) of each GET of a file
        self.credentials = set()
        self.signature = None  # if set, the query without which /files/ is refused
        self.serves_ranges = True
        self.requests = collections.Counter()  # of this window, by kind; clear it to begin another
        self.history = {}  # commit -> the folder of its files
        self.limited = 0  # requests that were answered with 429

    def add(self, repository, name, records):
        path = self.root / repository / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # An earlier commit may link to it.
        path.write_bytes(records if isinstance(records, bytes) else file_bytes(name, records))

    def keep_commit(self, repository):
        """Goes on serving the repository as it is now, under its commit, after it has changed."""
        folder = self.root / repository
        commit = _commit(folder)
        self.history[commit] = shutil.copytree(
            folder, self.root / "history" / commit, copy_function=os.link
        )

    def add_corpus(self, name, texts):
        """Deals the texts out in turn to a named corpus's training and validation files."""
        repository, train, validation = CORPORA[name]
        files = train + validation
        self.add(repository, "README.md", b"# A dataset card\n")
        for index, file in enumerate(files):
            own = texts[index :: len(files)]
            self.add(repository, file, [{"text": text, "url": "u"} for text in own])


def _content_id(path):
    stat = path.stat()
    return hashlib.sha1(
        f"{path.name} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns}".encode()
    ).hexdigest()


def _commit(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return hashlib.sha1("".join(map(_content_id, files)).encode()).hexdigest()


class _Handler(http.server.BaseHTTPRequestHandler):
    limit_headers: ClassVar = {}

    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, url = self.server, urllib.parse.urlsplit(self.path)
        path = urllib.parse.unquote(url.path)
        hub.credentials.add(self.headers["Authorization"])
        if hub.token and (self.headers["Authorization"] or "").partition(" ")[2] != hub.token:
            return self._answer(401)
        if path.startswith("/files/"):
            if hub.signature not in (None, url.query):
                return self._answer(403)
            return self._file(hub.root, path.removeprefix("/files/"), {})
        kind = "api" if path.startswith("/api/") else "resolvers"
        hub.requests[kind] += 1
        left = RATE_LIMITS[kind] - hub.requests[kind]
        self.limit_headers = {
            "RateLimit": f'"{kind}";r={max(left, 0)};t=123',
            "RateLimit-Policy": f'"fixed window";"{kind}";q={RATE_LIMITS[kind]};w=300',
        }
        if left < 0:
            hub.limited += 1
            return self._answer(429)
        pattern = r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        match = re.fullmatch(pattern, path)
        if not match or not (folder := hub.root / match[1]).is_dir():
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        commit = _commit(folder)
        if match[3] in hub.history:
            commit, folder = match[3], hub.history[match[3]]
        if match[3] not in (None, "main", commit):
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        if match[2] == "resolve" and hub.redirect:
            return self._answer(302, {"Location": f"{hub.redirect}/files/{match[1]}/{match[4]}"})
        if match[2] == "resolve":
            return self._file(folder, match[4], {"X-Repo-Commit": commit})
        if match[2] == "tree":
            return self._tree(folder, match[4], dict(urllib.parse.parse_qsl(url.query)))
        return self._answer(200, body=json.dumps({"id": match[1], "sha": commit}).encode())

    do_HEAD = do_GET

    def _tree(self, folder, inside, query):
        if not (folder / inside).is_dir():
            return self._answer(404, {"X-Error-Code": "EntryNotFound"})
        recursive = query.get("recursive", "").lower() == "true"
        entries = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": path.relative_to(folder).as_posix(),
                "oid": _content_id(path),
                "size": path.stat().st_size,
            }
            for path in sorted((folder / inside).glob("**/*" if recursive else "*"))
        ]
        first, headers = int(query.get("cursor", 0)), {}
        if first + _PAGE < len(entries):
            following = urllib.parse.urlencode(query | {"cursor": first + _PAGE})
            address = f"{self.server.url}{self.path.partition('?')[0]}?{following}"
            headers["Link"] = f'<{address}>; rel="next"'
        return self._answer(200, headers, json.dumps(entries[first : first + _PAGE]).encode())

    def _file(self, folder, name, headers):
        hub, path = self.server, folder / name
        if not path.is_file():
            return self._answer(404, {"X-Error-Code": "EntryNotFound"})
        size = path.stat().st_size
        ranged = hub.serves_ranges and re.match(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        first, fault = int(ranged[1]) if ranged else 0, None
        end = min(size, int(ranged[2]) + 1) if ranged and ranged[2] else size
        if self.command == "GET":
            hub.downloads.append((name, first))
            fault = hub.faults.pop(0) if hub.faults else None
        if isinstance(fault, int):
            return self._answer(fault)
        headers |= {"ETag": f'"{_content_id(path)}"', "Content-Length": end - first}
        if ranged:
            headers["Content-Range"] = f"bytes {first}-{end - 1}/{size}"
        self._answer(206 if ranged else 200, headers)
        if self.command == "GET" and end > first:
            with path.open("rb") as file:
                self.connection.sendfile(file, first, (end - first) // (2 if fault else 1) or 1)

    def _answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in (
            {"Content-Length": len(body)} | self.limit_headers | (headers or {})
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
