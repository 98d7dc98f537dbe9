"""One budget for a process, however many sources it has, and work that is linear in the data."""

import collections
import contextlib
import resource

import psutil
import pytest
from shards import checked_id, write_shards

from ranks import run_alone
from tk_data import Files, Loader, Mix
from tk_data._storage import local


@pytest.fixture
def bytes_read(monkeypatch):
    counts, chunks = collections.Counter(), local.Local.chunks

    def counted(self, file, start, stop):
        counts[file.url] += stop - start
        return chunks(self, file, start, stop)

    monkeypatch.setattr(local.Local, "chunks", counted)
    return counts


def mix_of(folder, suffix, sources, counts, size=40):
    paths = write_shards(folder, suffix, counts * sources, size)
    parts = [paths[n * len(counts) : (n + 1) * len(counts)] for n in range(sources)]
    return Mix({str(n): (Files(part, transform=checked_id), 1) for n, part in enumerate(parts)})


def test_a_mix_that_exceeds_the_cache_fetches_little_and_keeps_to_the_cap(
    tmp_path, monkeypatch, caplog, bytes_read
):
    monkeypatch.setenv("TK_DATA_CACHE_GB", "0.001")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path / "cache"))
    mix, seen = mix_of(tmp_path / "data", "jsonl.gz", 16, [50] * 4, size=1000), []
    bytes_read.clear()
    for batch in Loader(mix, 64, shuffle=True, seed=0, collate_fn=list):
        seen += batch
        if len(seen) == 1600:
            # Only reading ahead opens entries now, and by this step it has nothing left to do.
            assert not [f for f in psutil.Process().open_files() if f.path.startswith(str(cache))]
    assert sorted(seen) == list(range(3200))
    assert sum(path.stat().st_size for path in cache.glob("tk/data/*/*")) <= 10**6
    assert bytes_read.total() <= 1.5 * sum(path.stat().st_size for path in tmp_path.glob("data/*"))
    assert caplog.text.count("see TK_DATA_CACHE_GB") == 1


def test_data_that_passes_through_a_small_cache_stays_out_of_memory(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TK_DATA_CACHE_GB", "0.0005")
    dataset = Files(write_shards(tmp_path, "jsonl.gz", [20] * 100, 1000), transform=checked_id)
    assert list(dataset) == list(range(2000))
    assert not caplog.text


def descriptors_in_use(folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    mix, most = mix_of(folder, "jsonl", 40, [2] * 5), 0
    for _ in Loader(mix, 40, shuffle=True, seed=0):
        with contextlib.suppress(psutil.Error):
            most = max(most, psutil.Process().num_fds())
    return most


def test_all_sources_together_leave_half_of_the_descriptors(tmp_path):
    assert 32 < run_alone(descriptors_in_use, tmp_path) <= 64 + 8


def test_a_footer_is_not_read_again_for_each_row_group(tmp_path, bytes_read):
    (path,) = write_shards(tmp_path, "parquet", [5000], size=2)
    dataset = Files(path, transform=checked_id)
    assert len(dataset._blocks.counts) == 100
    assert sum(map(len, Loader(dataset, 100, shuffle=True, seed=0))) == 5000
    assert bytes_read.total() <= 3 * path.stat().st_size
