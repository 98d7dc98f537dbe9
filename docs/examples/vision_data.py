"""Write scikit-learn's digits as WebDataset shards, for vision.py.

python vision_data.py data/digits

These 1,797 handwritten digits are from "Optical Recognition of Handwritten Digits", by E. Alpaydin
and C. Kaynak, in the UCI Machine Learning Repository. They come with scikit-learn.
"""

import argparse
import io
import tarfile
from pathlib import Path

import cv2
from sklearn.datasets import load_digits

SHARD_SIZE = 120


def write_shard(path, samples):
    with tarfile.open(path, "w") as shard:
        for index, (pixels, label) in samples:
            _, png = cv2.imencode(".png", (pixels * 255 / 16).astype("uint8"))
            for extension, data in [("png", png.tobytes()), ("cls", str(label).encode())]:
                member = tarfile.TarInfo(f"{index:04}.{extension}")
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    digits = load_digits()
    samples = list(enumerate(zip(digits.images, digits.target, strict=True)))
    splits = {"train": [each for each in samples if each[0] % 5], "val": samples[::5]}
    for name, split in splits.items():
        for number, start in enumerate(range(0, len(split), SHARD_SIZE)):
            write_shard(folder / f"{name}-{number:02}.tar", split[start : start + SHARD_SIZE])


if __name__ == "__main__":
    main()
