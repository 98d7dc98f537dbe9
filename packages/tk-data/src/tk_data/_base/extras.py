"""Optional dependencies, which are imported where they are used."""

import importlib
from typing import Any

_PACKAGES = {"fsspec": "fsspec", "parquet": "pyarrow", "s3": "boto3", "zstd": "zstandard"}


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs `pip install {_PACKAGES[extra]}`, or tk-data's extra `{extra}`.",
            name=error.name,
        ) from error
