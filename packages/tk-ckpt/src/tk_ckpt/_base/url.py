"""`s3://bucket/key`, with the few operations of a path that make sense for it."""

import re
from pathlib import Path, PurePosixPath
from typing import Self

_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,254}")


class Url(str):
    """It is text, as `Path` would turn "s3://bucket" into the local folder "s3:/bucket"."""

    __slots__ = ()

    @classmethod
    def parse(cls, after_scheme: str) -> Self:
        bucket, *parts = [part for part in after_scheme.split("/") if part] or [""]
        # None of these errors repeats the URL, since it may hold a key or a signature.
        if not _BUCKET.fullmatch(bucket) or re.search(r"\?[^/]*=", after_scheme):
            raise ValueError(
                "An s3:// URL must have the form s3://bucket/prefix, with no credentials, host or "
                "query. Give those as boto3 takes them: AWS_ACCESS_KEY_ID, AWS_ENDPOINT_URL and "
                "so on."
            )
        url = cls("/".join([f"s3://{bucket}", *parts]))
        if {".", ".."} & set(parts) or re.search(r"[\x00-\x1f\ud800-\udfff]", url):
            raise ValueError(
                f"The prefix in s3://{bucket}/... has '.', '..' or a control character, which "
                "stores treat in different ways. Choose another."
            )
        return url

    @property
    def key(self) -> str:
        return "".join(self.split("/", 3)[3:])

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.rpartition("/")[0]) if self.key else self

    def __truediv__(self, name: str) -> "Url":
        return self if name == "." else Url(f"{self}/{name}")

    def is_relative_to(self, other: "Address") -> bool:
        return f"{self}/".startswith(f"{other}/")

    def relative_to(self, other: "Address") -> PurePosixPath:
        return PurePosixPath(self.removeprefix(str(other)).lstrip("/"))


Address = Path | Url
