"""An in-memory object store behind `tf.io.gfile`, which counts requests.

Listing and request counts follow TensorFlow's Cloud Storage client. The scheme is s3://, which
TensorFlow does not register, so an unpatched call fails instead of using the network.
"""

import io
import re
import threading
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import tensorflow as tf

PAGE_SIZE = 1000


class FakeBucket:
    """Holds `objects` by URL. `time` is a fake clock, which `sleep` advances."""

    def __init__(self):
        self.objects, self.time = {}, 0.0
        self.request_counts, self.write_times = Counter(), defaultdict(list)
        self.uploaded_bytes, self._lock = 0, threading.Lock()

    @contextmanager
    def install(self):
        names = "exists", "isdir", "stat", "listdir", "glob", "copy", "remove", "rmtree"
        functions = {name: getattr(self, name) for name in names}
        functions |= {"GFile": self.open_file, "get_registered_schemes": lambda: ["s3"]}
        clock = SimpleNamespace(monotonic=lambda: self.time, sleep=self.sleep)
        with patch.multiple(tf.io.gfile, **functions), patch("tfedge.utils.appending.time", clock):
            yield self

    def count_overhead_requests(self, input_url):
        """Count all requests, except one size query and one download of each input object."""
        with self._lock:
            return sum(
                count - (method in ("stat", "read") and url.startswith(input_url))
                for (method, url), count in self.request_counts.items()
            )

    def sleep(self, seconds):
        with self._lock:
            self.time += seconds

    def exists(self, url):
        self._count_request("stat", url)
        return url in self.objects or self.isdir(url)

    def isdir(self, url):
        self._count_request("list", url)
        return any(name.startswith(f"{url}/") for name in list(self.objects))

    def stat(self, url):
        return SimpleNamespace(length=len(self._get_object("stat", url)))

    def listdir(self, url):
        if not self.isdir(url):
            raise tf.errors.NotFoundError(None, None, url)
        names = {"".join(name.partition("/")[:2]) for name in self._list_names(f"{url}/")} - {""}
        self._count_request("list", url, 1 + len(names) // PAGE_SIZE)
        return sorted(names)

    def glob(self, pattern):
        directory = re.match(r"[^*?[\\]*/", pattern)[0]
        names = set(self._list_names(directory)) - {""}
        self._count_request("list", directory, 1 + len(names) // PAGE_SIZE)
        names |= {
            name[: slash.start()] for name in names for slash in re.finditer(r"(?<=[^/])/", name)
        }
        tokens = re.findall(r"\\?.", pattern)
        regex = re.compile("".join("[^/]*" if t == "*" else re.escape(t[-1]) for t in tokens))
        return sorted(filter(regex.fullmatch, (directory + name for name in names)))

    def copy(self, source, destination, overwrite=False):
        if source.startswith("s3://"):
            Path(destination).write_bytes(self._get_object("read", source))
        else:
            self._put_object(destination, Path(source).read_bytes())

    def remove(self, url):
        self._get_object("delete", url)
        del self.objects[url]

    def rmtree(self, url):
        self._count_request("list", url)
        for name in self._list_names(f"{url}/"):
            self.remove(f"{url}/{name}")

    @contextmanager
    def open_file(self, url, mode):
        assert mode in ("rb", "wb"), "an append would download and upload the whole object"
        file = io.BytesIO(self._get_object("read", url) if mode == "rb" else b"")
        yield SimpleNamespace(read=lambda size: self._read_file(url, file, size), write=file.write)
        if mode == "wb":
            self._put_object(url, file.getvalue())

    def _read_file(self, url, file, size):
        return file.read(self.stat(url).length if size == -1 else size)

    def _list_names(self, prefix):
        return [url.removeprefix(prefix) for url in list(self.objects) if url.startswith(prefix)]

    def _get_object(self, method, url):
        self._count_request(method, url)
        if url not in self.objects:
            raise tf.errors.NotFoundError(None, None, url)
        return self.objects[url]

    def _put_object(self, url, content):
        self._count_request("write", url, 2)  # One starts the session, and one sends the content.
        self.objects[url] = content
        self.write_times[url].append(self.time)
        self.uploaded_bytes += len(content)

    def _count_request(self, method, url, count=1):
        with self._lock:
            self.request_counts[method, url] += count
