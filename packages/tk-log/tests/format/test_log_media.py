"""Images, histograms and arrays in a run's rows."""

import io
import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from log_support import history, strict_rows, warned
from matplotlib.figure import Figure

from tk_log import Histogram, Image, Meters, Run, Table
from tk_log._format import media

RGB = np.arange(2 * 5 * 3, dtype=np.uint8).reshape(2, 5, 3) * 8
CHW = torch.from_numpy(RGB).permute(2, 0, 1)


def logged(folder, value):
    with Run(folder) as run:
        run.log(1, {"a/../b": value})
    return history(folder)[-1]["a/../b"]


def pixels(folder, data):
    path = folder / logged(folder, Image(data))["$image"]
    assert path.parent == folder / "images"
    return np.asarray(PIL.Image.open(io.BytesIO(path.read_bytes())))


def test_arrays_come_back_as_lists_from_strict_json(tmp_path):
    for array, expected in [
        (torch.tensor([0.5, math.nan], dtype=torch.bfloat16, requires_grad=True), [0.5, math.nan]),
        (np.array([1, 2], np.int16), [1, 2]),
        ((torch.tensor(1.5), -math.inf, np.bool_(True)), [1.5, -math.inf, True]),
        ([3], [3]),
        (torch.tensor([3]), 3),
    ]:
        assert repr(logged(tmp_path, array)) == repr(expected)
        assert len(strict_rows(tmp_path / "metrics.jsonl")) == 1


def test_each_layout_and_type_gives_the_same_pixels(tmp_path):
    floats = (CHW / 255).requires_grad_()
    for data in [RGB, CHW, floats, RGB / 255, CHW.numpy(), CHW[None], PIL.Image.fromarray(RGB)]:
        assert np.array_equal(pixels(tmp_path, data), RGB)
    for data in [RGB[..., 0], CHW[:1], CHW[0].long()]:
        assert np.array_equal(pixels(tmp_path, data), RGB[..., 0])
    assert pixels(tmp_path, torch.tensor([[True, False]])).tolist() == [[255, 0]]
    assert pixels(tmp_path, Figure(figsize=(2, 1), dpi=10)).shape == (10, 20, 4)


@pytest.mark.parametrize("kind", ["u2", "i2", "i4", "u8", "f2", "f4", "f8", "g"])
@pytest.mark.parametrize("order", "<>")
def test_byte_order_and_width_change_no_value(tmp_path, order, kind):
    dtype = np.dtype(order + kind)
    values = np.array([0, 1, 1, 200], dtype)
    assert (logged(tmp_path, values), logged(tmp_path, values[3:])) == ([0, 1, 1, 200], 200)
    assert logged(tmp_path, Histogram(values, 2))["$histogram"]["counts"] == [3, 1]
    meters = Meters()
    meters.update(x=values[3:], n=values[1])
    assert meters.flush() == {"x": 200}
    image = (RGB / 255 if dtype.kind == "f" else RGB).astype(dtype)
    assert np.array_equal(pixels(tmp_path, image), RGB)


def test_images_of_16_bits_and_of_pillows_modes_keep_their_shades(tmp_path, caplog):
    gray = RGB[..., 0]
    deep = gray.astype(np.uint16) * 257
    for data in [deep, deep.astype(">u2"), torch.from_numpy(deep)]:
        assert np.array_equal(pixels(tmp_path, data), gray)
    for array in [deep, deep.astype(">u2"), gray.astype(np.int32), gray.astype(np.float32) / 255]:
        assert np.array_equal(pixels(tmp_path, PIL.Image.fromarray(array)), gray)
    assert np.array_equal(pixels(tmp_path, PIL.Image.fromarray(RGB).convert("CMYK")), RGB)
    assert not warned(caplog)


def test_a_histogram_leaves_out_masked_values(tmp_path):
    found = logged(tmp_path, Histogram(np.ma.masked_equal([0, 2, -999], -999), 1))["$histogram"]
    assert (found["counts"], found["edges"]) == ([2], [0, 2])


def test_a_batch_is_a_grid_in_reading_order(tmp_path):
    batch = torch.arange(1, 6, dtype=torch.uint8).reshape(5, 1, 1, 1).expand(5, 1, 1, 2)
    assert pixels(tmp_path, batch).tolist() == [[1, 1, 2, 2, 3, 3], [4, 4, 5, 5, 0, 0]]


def test_values_are_clipped_and_another_range_is_told_once(tmp_path, caplog):
    media._warn_of_clipping.cache_clear()
    near = torch.tensor([[-0.1, 1.1, math.nan, math.inf]], dtype=torch.bfloat16)
    assert pixels(tmp_path, near).tolist() == [[0, 255, 0, 255]]
    assert not warned(caplog)
    for _ in range(2):
        Image(torch.tensor([[0.0, 255.0]]))
    (line,) = warned(caplog)
    assert "was clipped to the range 0 to 1" in line


def test_a_histogram_agrees_with_numpy(tmp_path):
    values = torch.randn(300, 7, generator=torch.Generator().manual_seed(0))
    counts, edges = np.histogram(values.double().numpy(), 10)
    found = logged(tmp_path, Histogram(torch.nn.Parameter(values), bins=10))["$histogram"]
    assert (found["counts"], found["not_finite"]) == (counts.tolist(), 0)
    assert found["edges"] == pytest.approx(edges.tolist())


@pytest.mark.parametrize(
    ("values", "finite"),
    [
        ([], 0),
        ([math.nan, math.inf], 0),
        (torch.ones(3, dtype=torch.bfloat16), 3),
        ([1e300] * 2, 2),
        ([-1.7e308, 1.7e308], 2),
        ([1.0, math.nextafter(1, 2)], 2),
        (torch.eye(2).to_sparse(), 4),
        ([True, False], 2),
    ],
)
def test_a_histogram_counts_every_value_whatever_their_range(tmp_path, values, finite):
    found = logged(tmp_path, Histogram(values))["$histogram"]
    assert sum(found["counts"]) == finite
    assert found["not_finite"] == torch.as_tensor(values).numel() - finite
    assert found["edges"] == sorted(found["edges"])


def test_bad_media_are_named(tmp_path, monkeypatch):
    for make, message in [
        (lambda: Image(torch.zeros(5, 6, 7)), r"shape \(5, 6, 7\)"),
        (lambda: Image(torch.zeros(0, 3, 2, 2)), r"shape \(0, 3, 2, 2\)"),
        (lambda: Image(np.broadcast_to(0, (10**5, 10**5))), "pixels; give fewer"),
        (lambda: Image("cat.png"), "got a str"),
        (lambda: Histogram([1j]), "complex"),
        (lambda: Histogram([1], bins=513), "bins=513"),
        (lambda: logged(tmp_path, PIL.Image.fromarray(RGB)), "'a/../b' is of type Image"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            make()
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ImportError, match="pip install pillow"):
        Image(RGB)


def test_each_step_has_its_image_once_after_restarts_and_none_is_deleted(tmp_path):
    def attempt(steps, shade, state=None):
        with Run(tmp_path) as run:
            if state:
                run.load_state_dict(state)
            for step in steps:
                run.log(step, {"sample": Image(np.full((2, 2), shade + step))})
                yield run.state_dict()

    def shades():
        paths = [tmp_path / row["sample"]["$image"] for row in history(tmp_path)]
        assert {*paths, tmp_path / "images/mine.png"} == set((tmp_path / "images").iterdir())
        return [PIL.Image.open(io.BytesIO(path.read_bytes())).getpixel((0, 0)) for path in paths]

    states = list(attempt([1, 2, 3], 0))
    (tmp_path / "images/mine.png").touch()
    list(attempt([2], 100, states[0]))
    assert shades() == [1, 102]
    list(attempt([4], 0, states[2]))
    assert shades() == [1, 2, 3, 4]
    assert len(list((tmp_path / "images.superseded").iterdir())) == 1


@pytest.mark.parametrize("version", [2, 3])
def test_a_folder_with_media_and_journals_opens_and_resumes(tmp_path, caplog, version):
    folder = shutil.copytree(Path(__file__).parent / f"run-format-{version}", tmp_path / "run")
    first, second, third = history(folder)
    assert repr(first) == repr({"step": 1, "loss": 1.0, "by_class": [0.5, math.nan]})
    assert second["weights"] == {
        "$histogram": {"counts": [2, 1], "edges": [0.0, 2.0, 4.0], "not_finite": 1}
    }
    with PIL.Image.open(folder / second["sample"]["$image"]) as image:
        assert np.asarray(image).tolist() == [[0, 255]]

    # The state of step 2 was saved before that step's flush and rows.
    meters, table = Meters(), Table(folder / "steps.tsv", ["step"], append=False)
    with Run(folder) as run, table:
        state = {"run": run, "table": table, "meters": meters}
        saved = [{"rows": 1, "step": 1}, {"rows": 1}, {"sums": {"loss": [2.0, 1.0]}}]
        for (name, entry), value in zip(state.items(), saved, strict=True):
            entry.load_state_dict(value)
            entry._on_checkpoint(name, "resume", 2)
        meters.update(loss=3.0)
        for name, entry in state.items():
            entry._on_checkpoint(name, "step", 3)
        run.log(3, meters.flush())
        table.log({"step": 3})
    assert history(folder)[1:] == [second, third]
    assert (folder / "steps.tsv").read_text() == "step\n1\n2\n3\n"
    assert json.loads((folder / "run.json").read_text())["format"] == 3
    assert not warned(caplog)
