"""Binary attachments of messages and tool results."""

from binascii import b2a_base64
from os import PathLike, fspath
from os.path import basename
from typing import Any, Self
lazy import mimetypes

from ferrule.data_struct import DataStruct
from ferrule.errors import UsageError

_IMAGE_SIGNATURES = {
    b"\x89PNG": "image/png",
    b"\xff\xd8": "image/jpeg",
    b"GIF8": "image/gif",
    b"RIFF": "image/webp",
}
_FILE_SIGNATURES = {
    b"%PDF": "application/pdf",
    b"RIFF": "audio/wav",
    b"ID3": "audio/mpeg",
    b"\xff\xfb": "audio/mpeg",
    b"\xff\xf3": "audio/mpeg",
    b"OggS": "audio/ogg",
    b"fLaC": "audio/flac",
}


class _Media(DataStruct, omit_defaults=True):
    data: bytes = b""
    media_type: str = ""
    url: str = ""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url or f'{self.media_type}, {len(self.data)} bytes'})"

    def __getitem__(self, key: str) -> Any:
        return self.base64 if key == "data" else super().__getitem__(key)

    @property
    def base64(self) -> str:
        return b2a_base64(self.data, newline=False).decode()

    @property
    def link(self) -> str:
        """`url`, or `data` as a data URL."""
        return self.url or f"data:{self.media_type};base64,{self.base64}"


class Image(_Media):
    """An image, as bytes or as a URL that the provider fetches."""

    def __post_init__(self) -> None:
        if self.url or self.media_type:
            return
        self.media_type = _detect_media_type(self.data, _IMAGE_SIGNATURES)
        if not self.media_type:
            raise UsageError(
                "Image takes the bytes of a PNG, JPEG, GIF or WebP file. Pass media_type= for "
                "another format, or use Image.open(path) or Image(url=...)."
            )

    @classmethod
    def open(cls, path: str | PathLike[str]) -> Self:
        """Read the image file at `path`."""
        with open(path, "rb") as file:
            return cls(file.read())


class File(_Media):
    """A document or audio file, as bytes or as a URL that the provider fetches."""

    name: str = ""

    def __post_init__(self) -> None:
        self.media_type = (
            self.media_type
            or _detect_media_type(self.data, _FILE_SIGNATURES)
            or mimetypes.guess_type(self.name or self.url)[0]
            or ""
        )
        if not (self.url or (self.media_type and isinstance(self.data, bytes))):
            raise UsageError(
                "File takes the bytes of a PDF or audio file. Pass media_type= for another "
                "format, or use File.open(path) or File(url=...)."
            )

    @classmethod
    def open(cls, path: str | PathLike[str]) -> Self:
        """Read the file at `path`."""
        with open(path, "rb") as file:
            return cls(file.read(), name=basename(fspath(path)))


def _detect_media_type(data: object, signatures: dict[bytes, str]) -> str:
    for signature, media_type in signatures.items():
        if isinstance(data, bytes) and data.startswith(signature):
            return media_type
    return ""
