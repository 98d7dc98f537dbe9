"""Files and connections that are open when the workers are forked."""

import contextlib
import gzip
import io
import multiprocessing
import os
import socket
import sqlite3
import tarfile
import tempfile
import zipfile

import pytest

from tk_data import Loader

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SIZE, COUNT = 3000, 12  # A record is shorter than a buffer, and all together are longer.
RECORDS = [f"{index:03}".encode() * (SIZE // 3) for index in range(COUNT)]


class InStep:
    """Two workers seek together and then read together, which a shared offset cannot survive."""

    def __init__(self, seek, read):
        self.seek, self.read, self.barrier = seek, read, multiprocessing.Barrier(2, timeout=100)

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        self.barrier.wait()
        place = self.seek(index)
        self.barrier.wait()
        return index, self.read(place)


def by_file(file):
    file.seek(0)
    file.read(10)  # Leaves a filled buffer, and the offset beyond it.
    return file, lambda index: file.seek(index * SIZE), lambda _: file.read(SIZE)


def by_descriptor(path, flags):
    number = os.open(path, flags)
    closer = contextlib.ExitStack()
    closer.callback(os.close, number)
    holder = type("Holder", (), {})()
    holder.number = number
    return closer, lambda i: os.lseek(holder.number, i * SIZE, 0), lambda _: os.read(number, SIZE)


def unnamed(path):
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(path.read_bytes())
    return by_file(file)


def in_text(path):
    file, seek, read = by_file(path.open(encoding="ascii"))
    return file, seek, lambda place: read(place).encode()


def in_gzip(path):
    path.write_bytes(gzip.compress(path.read_bytes(), 0))
    return by_file(gzip.open(path))


def in_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        for index, record in enumerate(RECORDS):
            archive.writestr(str(index), record)
    archive = zipfile.ZipFile(path)
    return archive, lambda index: archive.open(str(index)), lambda member: member.read()


def in_tar(path):
    with tarfile.open(path, "w") as archive:
        for index, record in enumerate(RECORDS):
            member = tarfile.TarInfo(str(index))
            member.size = SIZE
            archive.addfile(member, io.BytesIO(record))
    archive = tarfile.open(path)  # noqa: SIM115
    return archive, lambda index: archive.extractfile(str(index)), lambda member: member.read()


FILES = {
    "buffered": lambda path: by_file(path.open("rb")),
    "unbuffered": lambda path: by_file(path.open("rb", 0)),
    "for update": lambda path: by_file(path.open("r+b")),
    "descriptor": lambda path: by_descriptor(path, os.O_RDONLY),
    "descriptor for update": lambda path: by_descriptor(path, os.O_RDWR),
    **{"unnamed": unnamed, "text": in_text, "gzip": in_gzip, "zip": in_zip, "tar": in_tar},
}


@pytest.mark.parametrize("kind", FILES)
def test_each_worker_reads_its_own_samples_from_a_file_that_was_open(kind, tmp_path):
    (path := tmp_path / "data").write_bytes(b"".join(RECORDS))
    file, seek, read = FILES[kind](path)
    with file:
        loader = Loader(InStep(seek, read), 1, shuffle=True, seed=0, num_workers=2, collate_fn=list)
        assert sorted(sample for [sample] in loader) == list(enumerate(RECORDS))
        assert read(seek(5)) == RECORDS[5]


def test_the_parent_keeps_its_offset_and_a_log_stays_shared(tmp_path):
    (tmp_path / "data").write_bytes(b"0123456789")
    with (tmp_path / "data").open("rb", 0) as data, (tmp_path / "log").open("wb", 0) as log:
        data.read(2)
        loader = Loader(range(3), 1, num_workers=3, collate_fn=lambda _: log.write(data.read(3)))
        assert list(loader) == [3] * 3
        assert data.read(2) == b"23"
    assert (tmp_path / "log").read_bytes() == b"234" * 3


def hdf5(folder):
    import h5py

    file = h5py.File(folder / "data.h5", "w")
    return file, file.create_dataset("x", (3,), "f4")


def lightning_database(folder):
    import lmdb

    environment = lmdb.open(str(folder))
    return environment, environment.begin()


def sqlite(folder):
    connection = sqlite3.connect(folder / "data.db")
    return connection, connection.cursor()


class Holding(list):
    pass


@pytest.mark.parametrize("make", [hdf5, lightning_database, sqlite, lambda _: [socket.socket()]])
def test_a_handle_that_workers_cannot_share_warns_once_while_it_is_open(make, tmp_path, caplog):
    def read(workers, **attributes):
        dataset = Holding([1, 2])
        vars(dataset).update(attributes)
        return len(list(Loader(dataset, 2, num_workers=workers).steps(2)))

    handles = make(tmp_path)
    for handle in handles:
        read(1, stores={"train": handle})
        [message] = caplog.messages
        caplog.clear()
        assert message.startswith("`dataset.stores['train']` is an open ")
        assert "open it on first use" in message
    assert read(0, stores=handles) == read(1, stores=handles, pid=os.getpid()) == 2
    handles[0].close()
    assert read(1, stores=handles) == 2
    assert not caplog.records
