"""Object stores and other file systems, through fsspec."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import fsspec

from stepscope.model.errors import FileError
from stepscope.sources.source import Source

_EXTRAS = {
    "s3": "s3",
    "s3a": "s3",
    "bos": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "abfs": "azure",
    "abfss": "azure",
    "az": "azure",
}
_VERSION_KEYS = (
    "ETag",
    "etag",
    "generation",
    "md5Hash",
    "LastModified",
    "last_modified",
    "mtime",
    "updated",
    "created",
)


class Store:
    """The file system behind one URL."""

    def __init__(self, url: str) -> None:
        self.scheme, _, rest = url.partition("://")
        self._url = url
        with _errors(url):
            target, options = (f"s3://{rest}", _bos_options(url)) if self.scheme == "bos" else (url, {})
            try:
                self.files, self.path = fsspec.core.url_to_fs(target, **options)
            except ImportError as error:
                extra = _EXTRAS.get(self.scheme)
                how = f"pip install 'stepscope[{extra}]'" if extra else str(error)
                raise FileError(url, f"{self.scheme}:// needs a package that is not installed: {how}") from error
            except OSError as error:
                if self.scheme != "hdfs":
                    raise
                raise FileError(url, f"hdfs:// needs Java and Hadoop's libhdfs (set HADOOP_HOME): {error}") from error
        # The file system's own paths lack the scheme, and sometimes the host: both are put back on what it lists.
        kept = next(
            n for n in range(len(self.path), -1, -1) if url.rstrip("/").endswith(self.path[len(self.path) - n :])
        )
        self._prefix, self._dropped = url.rstrip("/")[: len(url.rstrip("/")) - kept], len(self.path) - kept

    def list(self) -> tuple[bool, list["RemoteSource"]]:
        """Whether the URL names one file, and every file that it names or holds."""
        with _errors(self._url):
            self.files.invalidate_cache()
            is_pattern = any(character in self.path for character in "*?[") and not self.scheme.startswith("http")
            found = self.files.glob(self.path, detail=True) if is_pattern else {self.path: self.files.info(self.path)}
            is_file = not is_pattern and found[self.path]["type"] != "directory"
            for path in [path for path, entry in found.items() if entry["type"] == "directory"]:
                found |= self.files.find(path, detail=True)
        files = sorted(
            (path, entry) for path, entry in found.items() if entry["type"] != "directory" and path[-1] != "/"
        )
        return is_file, [
            RemoteSource(self.files, path, self._prefix + path[self._dropped :], entry) for path, entry in files
        ]


def _bos_options(url: str) -> dict[str, Any]:
    """Baidu's store speaks S3 at its own host name with `s3.` before it."""
    host, key, secret = (os.environ.get(name) for name in ("BOS_HOST", "BOS_AK", "BOS_SK"))
    if not (host and key and secret):
        raise FileError(url, "set BOS_HOST, BOS_AK and BOS_SK (and BOS_STS for a temporary key) to read bos://")
    scheme, _, name = host.rstrip("/").rpartition("://")
    options: dict[str, Any] = {"key": key, "secret": secret, "token": os.environ.get("BOS_STS") or None}
    if name.endswith(".bcebos.com"):
        name = "s3." + name.removeprefix("s3.")
        options["client_kwargs"] = {"region_name": name.split(".")[1]}
    return options | {"endpoint_url": f"{scheme or 'https'}://{name}"}


class RemoteSource(Source):
    is_remote = True

    def __init__(self, files: Any, location: str, url: str, entry: dict[str, Any]) -> None:
        self._files, self._location = files, location
        self.path = url
        self.identity = f"{getattr(files, 'endpoint_url', None) or ''} {url}"
        self.size = entry.get("size") or 0
        self.stamp = _stamp(entry)
        self.is_lasting = any(entry.get(key) for key in _VERSION_KEYS)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        # Readers ask for large pieces, so reading ahead would only fetch what a probe does not need.
        with _errors(self.path):
            file = self._files.open(self._location, "rb", cache_type="none")
        with file, io.BufferedReader(_Guarded(file, self.path)) as guarded:
            yield guarded

    def fingerprint(self) -> str:
        with _errors(self.path):
            self._files.invalidate_cache()
            return _stamp(self._files.info(self._location))

    def neighbours(self, pattern: str, levels_up: int = 0) -> list[Source]:
        folder, url = (each.rsplit("/", levels_up + 1)[0] for each in (self._location, self.path))
        try:
            with _errors(url):
                self._files.invalidate_cache()
                entries = {entry["name"].rpartition("/")[2]: entry for entry in self._files.ls(folder, detail=True)}
        except FileError:
            return []
        return [
            RemoteSource(self._files, entry["name"], f"{url}/{name}", entry)
            for name, entry in sorted(entries.items())
            if entry["type"] != "directory" and re.fullmatch(pattern, name)
        ]


class _Guarded(io.RawIOBase):
    def __init__(self, file: Any, path: str) -> None:
        self._file, self._path = file, path

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return int(self._file.seek(offset, whence))
        except ValueError as error:
            raise OSError(str(error)) from error

    def readinto(self, buffer: Any) -> int:
        with _errors(self._path):
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _stamp(entry: dict[str, Any]) -> str:
    return f"{entry.get('size')} {next((entry[key] for key in _VERSION_KEYS if entry.get(key)), None)}"


@contextmanager
def _errors(url: str) -> Iterator[None]:
    """Each store's client has errors of its own, with no common base."""
    try:
        yield
    except FileError:
        raise
    except FileNotFoundError as error:
        raise FileError(url, "no such file or directory") from error
    except Exception as error:
        raise FileError(url, " ".join(str(error).split()) or type(error).__name__) from error
