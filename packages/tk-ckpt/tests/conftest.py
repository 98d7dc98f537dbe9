"""Fixtures. This file also puts its folder on `sys.path`, so tests can import `ckpt_support`."""

from bucket_support import url

from object_store import bucket, minio, proxy

__all__ = ["bucket", "minio", "proxy", "url"]
