"""Finding and reading files: local ones, those in S3, and any URL that fsspec opens."""
