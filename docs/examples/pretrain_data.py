"""Write the data for pretrain.py, into a folder or a bucket.

python pretrain_data.py data
python pretrain_data.py s3://my-bucket/data

The text comes with Python: its language reference, and the source of its standard library. Both are
copyright the Python Software Foundation, under the PSF License (docs.python.org/3/license.html).
"""

import argparse
import json
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

SHARDS = 4
END = 256  # Follows each document. A token is a byte here; put your tokenizer in its place.


def json_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def token_file(paths):
    documents = [np.array([*path.read_bytes(), END], np.uint16) for path in paths]
    return np.concatenate(documents).tobytes()


def files():
    """Yield the name and the bytes of each file."""
    # Topics overlap, and a repeated paragraph could be both trained on and held out.
    paragraphs = list(dict.fromkeys(filter(None, "\n\n".join(topics.values()).split("\n\n"))))
    yield "held-out.jsonl", json_lines(paragraphs[::25])
    del paragraphs[::25]
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    for shard in range(SHARDS):
        yield f"prose/{shard}.jsonl", json_lines(paragraphs[shard::SHARDS])
        yield f"code/{shard}.bin", token_file(modules[shard::SHARDS])


def write(place, content):
    if place.startswith("s3://"):
        import boto3

        bucket, key = place.removeprefix("s3://").split("/", 1)
        boto3.client("s3").put_object(Bucket=bucket, Key=key, Body=content)
    else:
        Path(place).parent.mkdir(parents=True, exist_ok=True)
        Path(place).write_bytes(content)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a folder or an s3:// URL")
    data = parser.parse_args().data.rstrip("/")
    for name, content in files():
        write(f"{data}/{name}", content)
