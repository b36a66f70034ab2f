"""Google Cloud Storage's JSON API on a loopback port, as far as gcsfs and TensorStore use it.

Only a process that has `environment`, and has called `connect_anonymously`, may use a gs:// URL.
"""

import base64
import hashlib
import http.server
import itertools
import json
import os
import re
import sys
import threading
import types
import urllib.parse
import urllib.request

import google_crc32c

from tests.loopback import LoopbackServer

BUCKET = "stand-in"
_DATE = "2020-01-01T00:00:00.000Z"


def connect_anonymously():
    """For a forked process, whose libraries were imported before it got its environment."""
    import fsspec.config

    assert "gcsfs" not in sys.modules
    fsspec.config.conf["gcs"] = {"token": "anon"}


def never_retry():
    """After `connect_anonymously`. The client would try again for half a minute."""
    import gcsfs.retry

    gcsfs.retry.is_retriable = lambda _: False


def use_folder_api():
    """After `connect_anonymously`. Sends gcsfs's gRPC calls about folders to the stand-in."""
    os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "true"
    from gcsfs.extended_gcsfs import ExtendedGcsFileSystem

    async def client(_):
        return _FolderClient()

    ExtendedGcsFileSystem._serves_control_api = lambda _: True
    ExtendedGcsFileSystem._get_control_plane_client = client


class _FolderClient:
    def _ask(self, method, name, query=""):
        from google.api_core import exceptions

        name = urllib.parse.quote(name.rpartition("/folders/")[2].rstrip("/") + "/", safe="")
        url = f"{os.environ['STORAGE_EMULATOR_HOST']}/folders/{name}?{query}"
        try:
            with urllib.request.urlopen(urllib.request.Request(url, method=method)) as answer:
                names = json.load(answer)["names"]
        except urllib.error.HTTPError as error:
            kinds = {404: exceptions.NotFound, 412: exceptions.FailedPrecondition}
            raise kinds[error.code](name) from None
        about = {"create_time": _DATE, "update_time": _DATE, "metageneration": 1}
        return [types.SimpleNamespace(name=f"{BUCKET}/folders/{n}", **about) for n in names]

    async def get_storage_layout(self, **_):
        from google.cloud.storage_control_v2 import StorageLayout

        return StorageLayout(hierarchical_namespace={"enabled": True})

    async def get_folder(self, request, **_):
        return self._ask("GET", request.name)[0]

    async def create_folder(self, request, **_):
        self._ask("POST", request.folder_id, "recursive=1" if request.recursive else "")

    async def delete_folder(self, request, **_):
        self._ask("DELETE", request.name)

    async def list_folders(self, request, **_):
        async def pages():
            for folder in self._ask("GET", request.prefix):
                yield folder

        return pages()


class BucketStandIn(LoopbackServer):
    """`objects` holds the one bucket, name -> bytes. What matches `refused` gets `refusal`.

    With a hierarchical namespace an object's `folders` are made with it, and stay when it goes.
    With `placeholders` each of them gets an empty object, as the console and gcsfuse write.
    """

    request_queue_size = 128

    def __init__(self, empty_folder):
        super().__init__(_Handler)
        self.objects, self.generations, self.uploads = {}, {}, {}
        self.folders, self.placeholders = set(), False
        self.refused, self.refusal = None, 403
        self.numbers, self.lock = itertools.count(1), threading.Lock()
        host = f"127.0.0.1:{self.server_port}"
        self.environment = {
            "STORAGE_EMULATOR_HOST": self.url,
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            # Without these, Orbax and gcsfs would ask Google what kind of bucket it is.
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            # Every search for credentials ends here, and finds none.
            "GOOGLE_APPLICATION_CREDENTIALS": "",
            "CLOUDSDK_CONFIG": str(empty_folder),
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), host),
        }

    def copy_to(self, prefix, folder):
        for name, content in list(self.objects.items()):
            if name.startswith(f"{prefix}/") and not name.endswith("/"):
                path = folder / name.removeprefix(f"{prefix}/")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        return folder

    def describe(self, name):
        content = self.objects[name]
        return {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            "size": str(len(content)),
            "generation": str(self.generations.get(name, 1)),
            "metageneration": "1",
            "crc32c": base64.b64encode(google_crc32c.value(content).to_bytes(4)).decode(),
            "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode(),
            "timeCreated": _DATE,
            "updated": _DATE,
        }


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        length = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(length)
        if len(self.body) < length:
            return
        path, _, query = self.path.partition("?")
        self.query = dict(urllib.parse.parse_qsl(query))
        with self.server.lock:
            status, content, headers = self._route(path)
        if isinstance(content, dict):
            content = json.dumps(content).encode()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_DELETE = do_GET

    def _route(self, path):
        server = self.server
        request = f"{self.command} {urllib.parse.unquote(self.path)}"
        if server.refused and re.search(server.refused, request):
            return _error(server.refusal, http.HTTPStatus(server.refusal).phrase)
        if path.startswith("/folders/"):
            return self._folder(urllib.parse.unquote(path.removeprefix("/folders/")))
        found = re.fullmatch(rf"(/\w+)?/storage/v1/b/{BUCKET}(/o/?)?(.*)", path)
        if not found:
            return _error(404, "Not found")
        if found[1] == "/upload":
            return self._upload()
        name, _, target = map(urllib.parse.unquote, found[3].partition(f"/rewriteTo/b/{BUCKET}/o/"))
        if not name:
            return 200, self._listing() if found[2] else {"name": BUCKET}, {}
        if name not in server.objects:
            return _error(404, "No such object")
        if refusal := self._unmet_condition(name):
            return refusal
        if target:
            return 200, {"done": True, "resource": self._store(target, server.objects[name])[1]}, {}
        if self.command == "DELETE":
            del server.objects[name]
            return 204, b"", {}
        if self.query.get("alt") == "media":
            return self._download(name)
        return 200, server.describe(name), {}

    def _folder(self, name):
        folders, (*parents, _) = self.server.folders, _folders_of(name)
        if self.command == "POST":
            if not (self.query.get("recursive") or folders.issuperset(parents)):
                return _error(412, "The parent folder does not exist")
            folders.update(_folders_of(name))
        elif name not in folders:
            return _error(404, "No such folder")
        elif self.command == "DELETE":
            if any(n.startswith(name) for n in (folders - {name}) | self.server.objects.keys()):
                return _error(412, "The folder is not empty")
            folders.remove(name)
        return 200, {"names": sorted(n for n in folders if n.startswith(name))}, {}

    def _listing(self):
        prefix, items, folders = self.query.get("prefix", ""), [], set()
        for name in sorted(name for name in self.server.objects if name.startswith(prefix)):
            first, slash, _ = name.removeprefix(prefix).partition("/")
            if slash and self.query.get("delimiter"):
                folders.add(f"{prefix}{first}/")
            else:
                items.append(self.server.describe(name))
        if self.query.get("includeFoldersAsPrefixes"):
            inside = re.compile(f"{re.escape(prefix)}[^/]+/")
            folders.update(filter(inside.fullmatch, self.server.folders))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def _download(self, name):
        content = self.server.objects[name]
        generation = self.server.describe(name)["generation"]
        headers = {"x-goog-generation": generation, "x-goog-metageneration": 1}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not wanted:
            return 200, content, headers
        first = int(wanted[1])
        part = content[first : int(wanted[2]) + 1 if wanted[2] else None]
        if not part:
            return _error(416, "The requested range cannot be satisfied")
        extent = f"bytes {first}-{first + len(part) - 1}/{len(content)}"
        return 206, part, headers | {"Content-Range": extent}

    def _upload(self):
        kind, uploads = self.query.get("uploadType"), self.server.uploads
        if kind == "media":
            return self._store(self.query["name"], self.body)
        if kind == "multipart":
            boundary = self.headers.get_param("boundary").encode()
            parts = (b"\n" + self.body).split(b"\n--" + boundary)[1:3]
            about, content = (part.partition(b"\n\n")[2] for part in parts)
            return self._store(json.loads(about)["name"], content)
        if kind == "resumable":
            number = str(next(self.server.numbers))
            uploads[number] = json.loads(self.body)["name"], bytearray()
            address = f"{self.server.url}/upload/storage/v1/b/{BUCKET}/o?upload_id={number}"
            return 200, b"", {"Location": address}
        name, content = uploads[self.query["upload_id"]]
        content += self.body
        if self.headers.get("Content-Range", "*").endswith(f"/{len(content)}"):
            return self._store(name, bytes(content))
        return 308, b"", {"Range": f"bytes=0-{len(content) - 1}"}

    def _store(self, name, content):
        if refusal := self._unmet_condition(name):
            return refusal
        self.server.objects[name] = content
        self.server.folders.update(_folders_of(name))
        if self.server.placeholders:
            self.server.objects.update(dict.fromkeys(_folders_of(name), b""))
        self.server.generations[name] = next(self.server.numbers) + 1
        return 200, self.server.describe(name), {}

    def _unmet_condition(self, name):
        now = self.server.describe(name)["generation"] if name in self.server.objects else "0"
        if self.query.get("ifGenerationMatch", now) != now:
            return _error(412, "A precondition does not hold")
        if self.query.get("ifGenerationNotMatch") == now:
            return 304, b"", {}
        return None


def _folders_of(name):
    return [name[: slash.end()] for slash in re.finditer("/", name)]


def _error(status, message):
    return status, {"error": {"code": status, "message": message}}, {}
