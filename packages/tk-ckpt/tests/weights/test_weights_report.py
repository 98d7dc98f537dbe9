"""The report makes a wrong load obvious."""

import logging

import pytest
import torch
from weights_support import assert_unchanged, prefixed, small_net, tree, values_for

from tk_ckpt import load_weights

DEEP = [f"blocks.{i}.{part}.{leaf}" for i in range(100) for part in "abcde" for leaf in "wb"]


def test_a_new_head_is_reported_with_both_shapes():
    report = load_weights(small_net(10), values_for(small_net(1000)))
    assert report.mismatched == ["fc.weight", "fc.bias"]
    assert report.missing == report.unexpected == []
    assert "fc.weight: (1000, 2) in the source, (10, 2) in the model" in str(report)


def test_a_thousand_keys_make_a_few_short_lines():
    source = {name: torch.ones(2) for name in DEEP[:10]}
    source |= {name: torch.ones(3) for name in DEEP[10:500]}
    source |= {f"extra{i}.x": torch.ones(2) for i in range(500)}
    report = load_weights(tree(*DEEP), source, ignore="blocks")
    lists = report.loaded, report.mismatched, report.missing, report.unexpected
    assert list(map(len, lists)) == [10, 490, 500, 500]
    lines = str(report).splitlines()
    assert len(lines) <= 8
    assert max(map(len, lines)) < 120
    assert "500 missing: blocks.* (500)" in str(report)


@pytest.mark.parametrize(
    ("saved", "wanted"), [("backbone.", ""), ("", "net."), ("module.a.", "c.")]
)
def test_a_load_that_matches_nothing_fails_with_the_prefixes_of_both_sides(saved, wanted):
    model = tree(*(wanted + name for name in DEEP))
    source = prefixed(saved, {name: torch.ones(2) for name in DEEP})
    old = saved.removeprefix("module.")
    message = f"(?s)Nothing.*`rename`.*missing: {wanted}blocks.*unexpected: {old}blocks"
    with assert_unchanged(model), pytest.raises(ValueError, match=message):
        load_weights(model, source)
    assert len(load_weights(model, source, rename={old: wanted}).loaded) == 1000


def test_a_load_that_matches_little_fails_with_the_prefixes_of_both_sides():
    model = tree("head.w", *(f"trunk.{name}" for name in DEEP))
    source = {"head.w": torch.ones(2)} | {f"encoder.{name}": torch.ones(2) for name in DEEP}
    with assert_unchanged(model), pytest.raises(ValueError, match="(?s)Only 1 .*trunk.*encoder"):
        load_weights(model, source)
    load_weights(model, source, rename={"encoder.": "trunk."}, strict=True)


@pytest.mark.parametrize("size", [2, 3], ids=["other names", "other shapes"])
def test_using_2_of_22_tensors_to_fill_2_of_22_is_refused_unless_the_rest_is_named(size):
    model, prefix = tree("a.w", "a.b", *DEEP[:20]), "old." * (size == 2)
    source = {"a.w": torch.ones(2), "a.b": torch.ones(2)}
    source |= {prefix + name: torch.ones(size) for name in DEEP[:20]}
    with assert_unchanged(model), pytest.raises(ValueError, match="Only 2 .*`ignore`.*`drop`"):
        load_weights(model, source)
    for options in {"drop": f"{prefix}blocks"}, {"ignore": "blocks"}:
        assert load_weights(model, source, **options).loaded == ["a.w", "a.b"]


def test_a_backbone_loads_into_a_larger_model_and_out_of_one():
    backbone, larger = tree("a.w", "a.b", "fc.w"), tree("a.w", "a.b", *DEEP[:20])
    assert load_weights(larger, values_for(backbone)).loaded == ["a.w", "a.b"]
    assert load_weights(backbone, values_for(larger)).loaded == ["a.w", "a.b"]


def test_a_load_where_only_the_names_match_is_an_error():
    with pytest.raises(ValueError, match=r"(?s)Nothing.*\(3,\) in the source, \(2,\) in the model"):
        load_weights(tree("w"), {"w": torch.ones(3)})


@pytest.mark.parametrize(
    ("saved", "drop"), [("", "fc"), ("module.", "fc"), ("_orig_mod.n.", "n.fc"), ("", "other")]
)
def test_a_drop_that_matches_no_whole_name_is_a_warning(saved, drop, caplog):
    model = tree("conv.w", "fc6.w", "fc7.w")
    source, rename = prefixed(saved, values_for(model)), {"n": ""} if "n." in saved else None
    report = load_weights(model, source, drop=drop, rename=rename)
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert f"No key starts with the whole name {drop!r}." in str(report)
    assert len(report.loaded) == 3


@pytest.mark.parametrize(("old", "new"), [("layer", "stage"), ("backbone_", "")])
def test_a_rename_that_ends_inside_names_is_pointed_out(old, new):
    model = tree(f"{new}a.w", f"{new}b.w")
    source = {f"module.{old}{name}.w": torch.ones(2) for name in "ab"}
    with pytest.raises(ValueError, match=f"(?s){old}a.w, {old}b.w.*whole name '{old}'"):
        load_weights(model, source, rename={old: new})


def test_an_ignore_that_ends_inside_names_excuses_none():
    model, source = tree("w", "fc6.w", "fc7.w"), {"w": torch.ones(2)}
    with pytest.raises(ValueError, match="2 missing: fc6.w, fc7.w"):
        load_weights(model, source, strict=True, ignore="fc")
    load_weights(model, source, strict=True, ignore=["fc6", "fc7"])


def test_a_drop_by_the_name_after_rename_is_refused_with_the_fix():
    model = tree("conv.w", "fc.w")
    source, rename = prefixed("module.encoder.", values_for(model)), {"encoder": ""}
    with assert_unchanged(model), pytest.raises(ValueError, match="before `rename`.*encoder.fc"):
        load_weights(model, source, drop="fc", rename=rename)
    assert load_weights(model, source, drop="encoder.fc", rename=rename).loaded == ["conv.w"]


def test_keys_cannot_forge_lines_or_flood_the_log():
    source = {"w": torch.ones(2), "a\nERROR\x1b[2J": torch.ones(1), "x" * 10**5: torch.ones(1)}
    text = str(load_weights(tree("w"), source))
    assert len(text.splitlines()) == 2
    assert "\x1b" not in text
    assert len(text) < 400


@pytest.mark.parametrize(
    ("classes", "ignore", "level"),
    [(5, (), logging.INFO), (9, (), logging.WARNING), (9, "fc", logging.INFO)],
)
def test_the_report_is_logged_once(classes, ignore, level, caplog):
    with caplog.at_level(logging.DEBUG, "tk.ckpt"):
        report = load_weights(small_net(classes), values_for(small_net()), ignore=ignore)
    assert caplog.record_tuples == [("tk.ckpt", level, str(report))]
