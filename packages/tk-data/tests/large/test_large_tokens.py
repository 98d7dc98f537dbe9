import gzip
import os
import pickle
import resource
import shutil
import struct
import threading
import time

import numpy as np
import pytest
import torch
from data_helpers import eventually, on_each_rank

from object_store import client
from ranks import run_alone
from tk_data import Loader, Mix, Tokens

IDS = np.random.default_rng(0).integers(0, 50_000, 1000)


def expected(tokens, length):
    starts = range(0, len(tokens) - length, length)
    return [list(tokens[start : start + length + 1]) for start in starts]


def samples(dataset):
    assert dataset[0].dtype is torch.int64
    return [sample.tolist() for sample in dataset]


def bare(path, tokens=IDS, dtype="uint16"):
    np.asarray(tokens).astype(dtype).tofile(path)
    return path


def llmc(path, tokens=IDS, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(tokens)
    path.write_bytes(header.tobytes() + tokens.astype(dtype).tobytes())
    return path


def megatron(path, tokens=IDS, code=8, dtype="<u2"):
    lengths = np.array([len(part) for part in np.array_split(tokens, 7)], "<i4")
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\x00\x00" + struct.pack("<QBQQ", 1, code, 7, 8)
    tables = lengths.tobytes() + pointers.tobytes() + np.arange(8, dtype="<i8").tobytes()
    path.with_suffix(".idx").write_bytes(header + tables)
    return bare(path, tokens, dtype)


def litgpt(path, code=8, dtype="<u2"):
    path.write_bytes(b"LITPKDS" + struct.pack("<QBQ", 1, code, 1000) + IDS.astype(dtype).tobytes())
    return path


def npy(path, tokens=IDS, dtype="<u2"):
    np.save(path.with_suffix(".npy"), tokens.astype(dtype))
    return path.with_suffix(".npy")


LAYOUTS = {
    "llm.c, GPT-2": llmc,
    "llm.c, Llama 3": lambda path: llmc(path, IDS, 20240801, 7, "<u4"),
    "Megatron, uint16": megatron,
    "Megatron, int32": lambda path: megatron(path, IDS, 4, "<i4"),
    "lit-gpt, uint16": litgpt,
    "lit-gpt, int32": lambda path: litgpt(path, 4, "<i4"),
    "npy": npy,
    "npy, big-endian": lambda path: npy(path, IDS, ">i8"),
    "npy, one row": lambda path: npy(path, IDS[None]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_header_gives_the_type_and_shows_truncation(tmp_path, layout):
    path = LAYOUTS[layout](tmp_path / "a.bin")
    for paths in (path, tmp_path, tmp_path / "*"):
        assert samples(Tokens(paths, 16)) == expected(IDS, 16)
    with pytest.raises(ValueError, match=f"dtype='int8' was given, but the header of {path}"):
        Tokens(path, 16, dtype="int8")
    os.truncate(path, size := path.stat().st_size - 8)
    with pytest.raises(ValueError, match=f"{path} ends at byte {size:,}.* 1,000 tokens"):
        Tokens(path, 16)


@pytest.mark.parametrize("dtype", ["uint16", np.uint16, torch.uint16])
@pytest.mark.parametrize("name", ["train.bin", "part-0.npy"])  # OLMo's .npy has no header.
def test_a_bare_file_needs_its_type(tmp_path, dtype, name):
    path = bare(tmp_path / name)
    assert samples(Tokens(path, 9, dtype=dtype)) == expected(IDS, 9)
    with pytest.raises(ValueError, match=f'{path} has no header.*dtype="uint16"'):
        Tokens(path, 9)


def test_no_sample_crosses_the_end_of_a_file(tmp_path):
    parts = [np.arange(count) + 100 * n for n, count in enumerate([9, 0, 4, 5, 1, 8, 13])]
    paths = [bare(tmp_path / f"{n}.bin", part) for n, part in enumerate(parts)]
    dataset = Tokens(tmp_path / "{0..6}.bin", 4, dtype="uint16")
    assert samples(dataset) == [sample for part in parts for sample in expected(part, 4)]
    assert dataset[-1].tolist() == [608, 609, 610, 611, 612]
    assert samples(pickle.loads(pickle.dumps(dataset))) == samples(dataset)
    assert Tokens(paths[::-1], 4, dtype="uint16")[0][0] == 600
    with pytest.raises(ValueError, match=r"14 tokens, but the longest file, .*6\.bin, has 13"):
        Tokens(paths, 13, dtype="uint16")


@pytest.mark.parametrize("vocabulary", [65, 50_257, 128_256, 262_145])
def test_the_wrong_type_is_refused_and_the_right_one_is_read(tmp_path, vocabulary):
    rng = np.random.default_rng(0)
    for tokens in rng.integers(0, vocabulary, 5000), rng.zipf(1.2, 5000) % vocabulary:
        for written, wrong, fault in [
            ("<u4", "<u2", "are wider"),
            ("<i8", "<u2", "are wider"),
            ("<i8", "<i4", "are wider"),
            ("<u4", "<i8", "are narrower"),
            (">u4", "<u4", "other byte order"),
            *[("<u2", "<u4", "are narrower")] * (vocabulary < 2**16),
        ]:
            path = bare(tmp_path / f"{written}{tokens.sum()}.bin", tokens, written)
            assert samples(Tokens(path, 999, dtype=written)) == expected(tokens, 999)
            with pytest.raises(ValueError, match=f"does not hold .*{fault}"):
                Tokens(path, 8, dtype=wrong)


@pytest.mark.parametrize(
    ("tokens", "dtype"),
    [
        (np.stack([IDS, IDS % 4], 1).ravel(), "uint16"),  # States and actions.
        (np.zeros(1000), "uint16"),
        (np.arange(1000) % 2, "uint16"),
        (np.where(np.arange(1000) % 100 < 20, IDS, 0), "uint16"),  # Padded.
        (np.where(np.arange(1000) % 100 < 20, IDS, -100), "int32"),
        (IDS * 2000, "uint32"),  # A catalogue of 100 million items.
    ],
)
def test_unusual_tokens_are_not_taken_for_the_wrong_type(tmp_path, tokens, dtype):
    path = bare(tmp_path / "a.bin", tokens, dtype)
    assert samples(Tokens(path, 9, dtype=dtype)) == expected(tokens, 9)


def test_megatrons_cached_indexes_are_no_tokens(tmp_path, caplog):
    megatron(tmp_path / "web_text_document.bin")
    for name in [
        "web_text_document_train_indexmap_90ns_16sl_1234s_doc_idx",
        "web_text_document_valid_indexmap_9ns_16sl_1234s_sample_idx",
        "index-cache/0a1b2c_index",
        "web_text_document/cache/GPTDataset_indices/0a1b2c-GPTDataset-train-shuffle_index",
        "cache/0a1b2c-BlendedDataset-test-dataset_sample_index",
    ]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / name, np.arange(99))
    for name in "README.md", "_SUCCESS", "tokenizer.json", "cache/0a1b2c-description.txt":
        (tmp_path / name).write_text("{}")
    for paths in tmp_path, tmp_path / "*", tmp_path / "**":
        assert samples(Tokens(paths, 16)) == expected(IDS, 16)
    assert not caplog.text
    bare(tmp_path / "more.tokens")
    assert samples(Tokens(tmp_path, 16)) == expected(IDS, 16)
    assert f"are not read, such as {tmp_path}/more.tokens" in caplog.text


def test_what_is_not_a_token_file_is_named(tmp_path):
    def refused(path, message, dtype="uint16"):
        with pytest.raises(ValueError, match=message) as caught:
            Tokens(path, 4, dtype=dtype)
        assert str(path.with_suffix("")) in str(caught.value)

    path = tmp_path / "a.bin"
    for data, message in [
        (gzip.compress(bytes(100)), "gzip"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (np.uint32([2, 16, 20, 24, 7, 9]).tobytes(), "a chunk of LitData"),
        (bytes(101), "ends inside a token, at byte 101"),
        (b"\x93NUMPY\x01\x00\x10\x00{'descr': (((   \n", "header .* is corrupt"),
    ]:
        path.write_bytes(data)
        refused(path, message)
    torch.save(torch.arange(9), path)
    refused(path, "torch.save")
    refused(llmc(path, magic=20240522), "magic number 20240522")
    refused(npy(path, IDS, "f4"), "float32", None)
    refused(npy(path, IDS, object), "object", None)
    refused(npy(path, IDS.reshape(10, 100)), r"shape \(10, 100\)")
    refused(megatron(path, code=7), "type code 7")
    refused(path.with_suffix(".idx"), "give Tokens the .bin")
    for size in (60, 20, 0):
        os.truncate(path.with_suffix(".idx"), size)
        refused(path, f"ends early, at byte {size}")
    with pytest.raises(FileNotFoundError, match=r"No file matches .*\*\.tok"):
        Tokens(tmp_path / "*.tok", 4)
    with pytest.raises(TypeError, match="integer type"):
        Tokens(path, 4, dtype="float32")


@pytest.mark.parametrize("names", [("train.bin", "val.bin"), ("train/0.bin", "val/0.bin")])
def test_a_folder_with_training_and_validation_tokens_is_refused(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        bare(tmp_path / name)
    with pytest.raises(ValueError, match=f"several splits.*{names[1]}"):
        Tokens(tmp_path, 4, dtype="uint16")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("input.txt", "Où est la bibliothèque ?\r\n".encode() * 2000, "is text"),
        ("ids.bin", b"15496 995 0 50256\n", "is text"),
        ("meta.pkl", pickle.dumps({"vocab_size": 65}).ljust(64, b"\0"), "is a .pkl file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_glob_matches_beside_the_tokens_is_not_read_as_ids(tmp_path, name, data, message):
    bare(tmp_path / "train.bin")
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name} {message}"):
        Tokens(tmp_path / "*", 4, dtype="uint16")
    if message == "is text":
        assert Tokens(tmp_path / name, 4, dtype="uint8")[0].tolist() == list(data[:5])


def test_copies_and_empty_files_are_reported(tmp_path, caplog):
    bare(tmp_path / "a.bin"), bare(tmp_path / "b.bin", IDS[::-1])
    Tokens(tmp_path, 4, dtype="uint16")
    assert not caplog.text
    npy(tmp_path / "a.bin"), (tmp_path / "c.bin").touch()
    Tokens(tmp_path, 4, dtype="uint16")
    assert f"a.bin and {tmp_path}/a.npy seem to hold the same samples" in caplog.text
    assert "c.bin has 0 bytes" in caplog.text


def _loader(paths, length=8, **options):
    return Loader(Tokens(paths, length, dtype="uint16"), 6, shuffle=True, seed=1, **options)


def test_data_may_move_but_not_change(tmp_path):
    (old := tmp_path / "old").mkdir()
    bare(old / "a.bin"), bare(old / "b.bin", IDS[::-1])
    loader = _loader(old)
    list(loader.steps(3))
    state, rest = loader.state_dict(), torch.cat(list(loader))
    new = shutil.move(old, tmp_path / "new")
    (moved := _loader(new)).load_state_dict(state)
    assert torch.equal(torch.cat(list(moved)), rest)
    with pytest.raises(ValueError, match="Tokens of length=8, but this Loader has length=9"):
        _loader(new, 9).load_state_dict(state)
    bare(new / "b.bin", np.where(np.arange(1000) == 500, 7, IDS[::-1]))
    with pytest.raises(ValueError, match=r"contents of \S*new/b\.bin differ"):
        _loader(new).load_state_dict(state)


def test_a_file_that_changes_during_a_run_is_named_and_a_touched_one_is_not(tmp_path):
    dataset = Tokens(path := bare(tmp_path / "a.bin"), 8, dtype="uint16")
    os.utime(path, (1, 1))
    assert samples(dataset) == expected(IDS, 8)
    bare(path, IDS[::-1])
    with pytest.raises(ValueError, match=f"{path} has changed"):
        dataset[0]


def batches_until_the_error(folder, workers, rename):
    resource.setrlimit(resource.RLIMIT_NOFILE, (96, 96))
    loader, seen = _loader(folder, num_workers=workers), []
    with pytest.raises(ValueError, match=r"\d\.bin has changed"):  # noqa: PT012
        for batch in loader:
            seen.append(batch.tolist())
            for path in folder.iterdir() if loader.step == 3 else ():
                if rename:
                    bare(folder.parent / "new", IDS[:100] // 2).rename(path)
                else:
                    with path.open("r+b") as file:
                        file.write((IDS[:100] // 2).astype("uint16").tobytes())
    return seen


@pytest.mark.parametrize(("workers", "rename"), [(0, False), (0, True), (2, False), (2, True)])
def test_no_batch_has_changed_bytes_with_more_files_than_descriptors(tmp_path, workers, rename):
    (folder := tmp_path / "tokens").mkdir()
    for number in range(120):
        os.utime(bare(folder / f"{number}.bin", IDS[number : number + 100]), (1, 1))
    whole = [batch.tolist() for batch in _loader(folder)]
    seen = run_alone(batches_until_the_error, folder, workers, rename)
    assert len(seen) >= 3
    assert seen == whole[: len(seen)]


def test_an_edit_between_the_checked_pieces_of_a_large_file_is_named(tmp_path):
    (path := tmp_path / "a.bin").touch()
    os.truncate(path, 2**30)
    os.utime(path, (1, 1))
    dataset = Tokens(path, 8, dtype="uint16")
    os.link(path, tmp_path / "backup")
    assert not dataset[10_000].any()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"\7", 160_000)
    with pytest.raises(ValueError, match="a.bin has changed its time"):
        dataset[10_000]


def test_a_store_that_cannot_refuse_another_version_is_checked_at_each_save(tmp_path):
    pytest.importorskip("fsspec")
    os.utime(path := bare(tmp_path / "a.bin"), (1, 1))
    loader = _loader(f"local://{path}")
    list(loader.steps(3))
    loader.state_dict()
    bare(path, IDS[::-1])
    with pytest.raises(ValueError, match="a.bin has changed"):
        loader.state_dict()


def test_a_huge_file_opens_without_being_read_and_its_end_is_checked(tmp_path):
    path = tmp_path / "a.bin"
    path.touch()
    os.truncate(path, 2**40)
    state = _loader(path, 4096).state_dict()
    assert state["dataset_length"] == 2**27 - 1
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\7\0")
    with pytest.raises(ValueError, match=r"a\.bin differ"):
        _loader(path, 4096).load_state_dict(state)
    path.unlink()


def test_a_bucket_gives_the_same_batches_fetches_each_once_and_may_fail(tmp_path, bucket, proxy):
    megatron(tmp_path / "a.bin"), llmc(tmp_path / "b.bin", IDS[::-1])
    for path in tmp_path.iterdir():
        client().put_object(Bucket=bucket, Key=f"t/{path.name}", Body=path.read_bytes())
    local, remote = Tokens(tmp_path, 40), Tokens(f"s3://{bucket}/t/*.bin", 40)
    options = {"shuffle": True, "seed": 0}
    wanted = [torch.cat(list(loader)) for loader in on_each_rank(3, local, 6, **options)]
    proxy.requests.clear()
    for workers, loader, batches in zip((0, 2, 0), range(3), wanted, strict=True):
        loader = Loader(remote, 6, rank=loader, world_size=3, num_workers=workers, **options)
        assert torch.equal(torch.cat(list(loader)), batches)
    assert sum(request.received for request in proxy.requests) == len(local) * 41 * 2

    faults = iter([503, "cut", "reset"])
    proxy.fault = lambda request: next(faults, None)
    loader, moved = Loader(remote, 6, **options), Loader(local, 6, **options)
    assert torch.equal(next(loader.steps()), next(moved.steps()))
    moved.load_state_dict(loader.state_dict())
    eventually(lambda: all(thread.name != "tk-files-fetch" for thread in threading.enumerate()))

    client().put_object(Bucket=bucket, Key="t/a.bin", Body=bytes(2000))
    with pytest.raises(ValueError, match=f"s3://{bucket}/t/a.bin has changed"):
        list(loader)


def test_a_mix_of_many_sources_in_a_bucket_has_one_pool_of_threads(tmp_path, bucket, proxy):
    for number in range(4):
        data = npy(tmp_path / "a", IDS + number).read_bytes()
        client().put_object(Bucket=bucket, Key=f"{number}.npy", Body=data)
    mix = Mix({str(n): (Tokens(f"s3://{bucket}/{n}.npy", 9), 1) for n in range(4)})
    counts = []

    def count(request):
        counts.append(sum(thread.name == "tk-files-fetch" for thread in threading.enumerate()))
        time.sleep(0.02)

    proxy.fault = count
    list(Loader(mix, 16, shuffle=True, seed=0).steps(1))
    assert 8 < max(counts) <= 32


class Masked(Tokens):
    def __getitem__(self, index):
        return super().__getitem__(index) * (torch.rand(9) > 0.5)


def test_a_subclass_that_draws_is_seeded_for_each_sample_also_in_a_mix(tmp_path):
    path = bare(tmp_path / "a.bin")
    plain, masked = (kind(path, 8, dtype="uint16") for kind in (Tokens, Masked))
    for dataset in masked, Mix({"plain": (plain, 1), "masked": (masked, 1)}):
        small, large = (torch.cat(list(Loader(dataset, n).steps(12 // n))) for n in (2, 12))
        assert torch.equal(small, large)
        assert (large == 0).sum() > 9
