"""Where input comes from and output goes: a path, `-`, or a URL that fsspec reaches."""

import contextlib
import gzip
import io
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any, cast
from urllib.parse import parse_qsl, unquote

from jobyard.model.errors import ConfigurationError, JobyardError, missing_extra
from jobyard.stores.urls import redacted

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(\S*)")
_HTTP_TIMEOUT = 30
_GZIP_START = b"\x1f\x8b"
_FILE_ERRORS = (OSError, EOFError, zlib.error)


class FileError(JobyardError):
    """An input or output that could not be read or written."""


class _UnchangingFile(io.FileIO):
    """A file whose reads fail once it has been written to, so that no newer byte is returned."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._opened_as = self._version()

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self.fileno())
        return status.st_size, status.st_mtime_ns

    def readinto(self, buffer: Any) -> int | None:
        count = super().readinto(buffer)
        if self._version() != self._opened_as:
            raise OSError("it changed while it was being read")
        return count


class Location:
    """The place of one input or output, with the operations that a run needs on it."""

    def __init__(self, text: str) -> None:
        match = _URL.match(text)
        self.scheme = match[1].lower() if match else "file"
        if self.scheme not in ("file", "s3", "http", "https"):
            raise ConfigurationError(f"{self.scheme}:// is not one of s3://, http:// and https://")
        self._url = text
        address, _, self._query = text.partition("?") if match else (text, "", "")
        self.is_remote = self.scheme != "file"
        self.is_standard = text in ("-", "/dev/stdin", "/dev/stdout")
        self.address = address if self.is_remote or not match else unquote(address[7:])
        # The path is absolute, since importing the function may change the current folder.
        self.path = Path(os.path.expanduser(self.address)).absolute()
        self._bucket, _, self._key = self.address.partition("://")[2].partition("/")
        self.is_gzip = self.address.lower().endswith((".gz", ".gzip"))

    def __str__(self) -> str:
        """Show the address without its query, which may hold a signature."""
        return redacted(self.address)

    @property
    def identity(self) -> str:
        """The address with its S3 endpoint, since two servers may hold objects of one name."""
        endpoint = self._s3_options().get("endpoint_url") or os.environ.get("AWS_ENDPOINT_URL")
        return f"{endpoint} {self.address}"

    @property
    def is_stream(self) -> bool:
        """Whether it is a pipe or a device, which cannot be read twice or resumed."""
        if self.is_standard or self.is_remote:
            return self.is_standard
        if self.address.startswith(("/dev/stderr", "/dev/fd/")):  # It may lead to a file.
            return True
        return os.path.exists(self.path) and not (self.path.is_file() or self.path.is_dir())

    def is_stdin(self) -> bool:
        """Whether it is the file from which stdin was redirected."""
        with contextlib.suppress(OSError):
            is_file = not (self.is_stream or self.is_remote)
            return is_file and os.path.samestat(self.path.stat(), os.fstat(0))
        return False

    def is_same_file(self, other: "Location") -> bool:
        if self.is_stream or other.is_stream:
            return False
        if self.is_remote or other.is_remote:
            return self.address == other.address
        with contextlib.suppress(OSError):
            return self.path.samefile(other.path)
        return self.path.resolve() == other.path.resolve()

    @contextlib.contextmanager
    def explaining(self, action: str) -> Iterator[None]:
        """Turn what goes wrong in reading or writing into one line that names this location."""
        try:
            yield
        except (JobyardError, BrokenPipeError):
            raise
        except Exception as error:
            # The libraries behind fsspec have errors of their own.
            if not (self.is_remote or isinstance(error, _FILE_ERRORS)):
                raise
            raise FileError(f"cannot {action} {self}: {_reason(error)}") from None

    def open(self) -> IO[bytes]:
        """Open the stored bytes. A URL is copied first, since no connection lasts a long run."""
        if self.is_stream:
            return open(0 if self.is_standard else self.path, "rb", closefd=not self.is_standard)
        if not self.is_remote:
            return io.BufferedReader(_UnchangingFile(self.path))
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        if self.scheme == "s3":
            with self._filesystem.open(self.address, "rb") as remote:
                shutil.copyfileobj(remote, copy, 2**20)
        else:
            # Servers also describe a .gz file by Content-Encoding, so `decompressed` undoes both.
            as_sent = {"auto_decompress": False, "headers": {"Accept-Encoding": "gzip"}}
            self._filesystem.get_file(self._url, copy, **as_sent if self.is_gzip else {})
        copy.seek(0)
        return copy

    def decompressed(self, stored: IO[bytes]) -> io.BufferedReader:
        if not self.is_gzip:
            return cast(io.BufferedReader, stored)
        decompressed: io.BufferedReader = io.BufferedReader(
            gzip.GzipFile(fileobj=stored, mode="rb")
        )
        # A web server may compress a .gz file again as it sends it.
        if self.scheme in ("http", "https") and decompressed.peek(2).startswith(_GZIP_START):
            return io.BufferedReader(gzip.GzipFile(fileobj=decompressed, mode="rb"))
        return decompressed

    def check_writable(self) -> None:
        if self.scheme in ("http", "https"):
            raise ConfigurationError(f"{self} can only be read; write to a path or to s3://")
        if self.is_remote:
            if not self._key or self._key.endswith("/"):
                raise ConfigurationError(f"{self} names no object; use s3://bucket/key")
            try:
                self._filesystem.call_s3("head_bucket", Bucket=self._bucket)
            except FileNotFoundError:
                why = f"there is no bucket {self._bucket!r}"
                raise FileError(f"cannot write {self}: {why}") from None
            except PermissionError:
                pass  # A policy that is limited to a prefix does not allow the question.
        elif not self.is_standard and (self.path.is_dir() or not self.path.parent.is_dir()):
            why = "it is a folder" if self.path.is_dir() else "its folder does not exist"
            raise FileError(f"cannot write {self}: {why}")

    def exists(self) -> bool:
        """Raise if the server does not tell, where the `isfile` of s3fs would answer no."""
        if not self.is_remote:
            return self.path.exists()
        try:
            self._filesystem.call_s3("head_object", Bucket=self._bucket, Key=self._key)
        except FileNotFoundError:
            return False
        except PermissionError:
            # S3 also answers so for a missing key, to those who may not list the whole bucket.
            if self._is_unlisted():
                return False
            raise FileError(
                f"cannot tell whether {self} is free: the server answered 403; "
                "check the credentials, and allow s3:GetObject and s3:ListBucket on its prefix"
            ) from None
        return True

    def _is_unlisted(self) -> bool:
        bucket, key = self._bucket, self._key
        with contextlib.suppress(PermissionError):
            # A key is listed before all others that start with it.
            found = self._filesystem.call_s3(
                "list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1
            )
            keys = [one["Key"] for one in found.get("Contents", ())]
            return key not in keys and bool(keys or not found["IsTruncated"])
        return False

    def delete(self) -> None:
        if self.is_remote:
            self._filesystem.rm_file(self.address)
        else:
            self.path.resolve().unlink()

    def replace_with(self, file: Path) -> None:
        """Replace the content atomically. For a path, `file` is moved, and must be on its disk."""
        if self.is_remote:
            self._filesystem.put_file(str(file), self.address)
        else:
            file.replace(self.path.resolve())

    def write(self, data: bytes, *, append: bool = False) -> None:
        """Write a small file. To append to an S3 object, all of it is sent again."""
        data = gzip.compress(data) if self.is_gzip else data
        if self.is_remote:
            before = self._filesystem.cat_file(self.address) if append and self.exists() else b""
            self._filesystem.pipe_file(self.address, before + data)
        else:
            with open(self.path, "ab" if append or self.is_stream else "wb") as file:
                file.write(data)

    @cached_property
    def _filesystem(self) -> Any:
        try:
            import aiohttp
            import fsspec  # type: ignore[import-untyped]

            if self.scheme == "s3":
                return fsspec.filesystem("s3", use_listings_cache=False, **self._s3_options())
        except ImportError:
            raise missing_extra("s3", f"{self.scheme}://") from None
        timeout = aiohttp.ClientTimeout(sock_connect=_HTTP_TIMEOUT, sock_read=_HTTP_TIMEOUT)
        client = {"timeout": timeout, "trust_env": True}
        return fsspec.filesystem("http", encoded=True, client_kwargs=client)

    def _s3_options(self) -> dict[str, str]:
        """Read settings from the query and $S3_*. s3fs finds the rest as the AWS tools do."""
        query = dict(parse_qsl(self._query.replace("+", "%2B")))

        def setting(name: str) -> str:
            return query.get(name) or os.environ.get(f"S3_{name.upper()}", "")

        endpoint = setting("endpoint")
        if endpoint and "://" not in endpoint:
            scheme = "http" if setting("insecure").lower() in ("true", "1") else "https"
            endpoint = f"{scheme}://{endpoint}"
        given = {"endpoint_url": endpoint, "key": setting("access_key")}
        given["secret"] = setting("secret_key")
        return {name: value for name, value in given.items() if value}


def _reason(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "it does not exist"
    if status := getattr(error, "status", None):
        return f"the server answered {status}"
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return _URL.sub(lambda url: redacted(url[0].partition("?")[0]), text)
