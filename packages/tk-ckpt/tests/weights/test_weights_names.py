"""Wrapper prefixes, `drop`, `rename` and `ignore`."""

import random

import pytest
import torch
from torch import nn
from weights_support import assert_holds, assert_unchanged, prefixed, snapshot, tree, values_for

from tk_ckpt import load_weights


def assert_lands(model_names, landing, **options):
    """Check that each source key fills the model's tensor that `landing` gives for it."""
    model = tree(*model_names)
    source = {key: torch.full((2,), index + 1.0) for index, key in enumerate(landing)}
    report = load_weights(model, source, **options)
    expected = {name: torch.zeros(2) for name in model_names}
    expected |= {name: source[key] for key, name in landing.items() if name}
    assert_holds(model, expected)
    assert sorted(report.loaded) == sorted(filter(None, landing.values()))
    return report


@pytest.mark.parametrize(
    "prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module.", "module.module."]
)
def test_wrapper_prefixes_of_the_source_go(prefix):
    assert_lands(["fc.weight"], {f"{prefix}fc.weight": "fc.weight"}, strict=True)


@pytest.mark.parametrize(
    "landing",
    [
        {"module.attn_module.weight": "attn_module.weight"},
        {"module.se_module.fc.w": "se_module.fc.w", "module.module_a.w": "module_a.w"},
        {"a._orig_mod.w": "a.w", "b._checkpoint_wrapped_module.w": "b.w"},
        {"_fsdp_wrapped_module.a._fsdp_wrapped_module.w": "a.w"},
        {"generator.module.w": "generator.w", "critic.module.w": "critic.w"},
        {"module.a.w": "a.w", "_orig_mod.b.w": "b.w", "c.w": "c.w"},
        {"module.module": "module"},
        # From here on, the model has a real attribute called `module`.
        {"module.w": "module.w"},
        {"module.module.w": "module.w"},
        {"module.w": "module.w", "w": "w"},
        {"module.module.w": "module.w", "module.w": "w"},
        {"module.a.module.w": "a.module.w", "module.a.w": "a.w"},
        {"module.module.module.w": "module.module.w"},
    ],
)
def test_only_wrappers_are_removed(landing):
    assert_lands(list(landing.values()), landing, strict=True)


def test_a_source_with_only_the_real_module_attribute_fills_that():
    assert_lands(["module.w", "w", "head.w"], {"module.w": "module.w"})


def test_a_real_module_attribute_that_the_model_lacks_keeps_its_name():
    report = assert_lands(["a.w"], {"a.w": "a.w", "a.module.w": None, "module.b.w": None})
    assert sorted(report.unexpected) == ["a.module.w", "b.w"]


def test_a_real_module_attribute_is_not_filled_by_bare_keys():
    with pytest.raises(ValueError, match="1 missing: module.fc.w"):
        load_weights(tree("module.fc.w"), {"fc.w": torch.ones(2)})
    assert_lands(["module.fc.w"], {"fc.w": "module.fc.w"}, rename={"": "module"})


def test_any_model_loads_its_own_keys_under_any_wrappers():
    generator = random.Random(0)
    for _ in range(300):
        paths = [
            generator.choices(["module", "a", "se_module"], k=generator.randint(0, 3))
            for _ in range(generator.randint(1, 5))
        ]
        names = sorted({".".join([*path, "w"]) for path in paths})
        wrappers = "".join(generator.choices(["module.", "_orig_mod."], k=generator.randint(0, 3)))
        assert_lands(names, {wrappers + name: name for name in names}, strict=True)


def test_wrappers_of_the_model_are_left_out_of_the_report():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    bare = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    source = values_for(bare)
    inner = [torch.compile(bare[0], backend="eager"), checkpoint_wrapper(bare[1]), bare[2]]
    model = torch.compile(nn.DataParallel(nn.Sequential(*inner)), backend="eager")
    report = load_weights(model, prefixed("module.", source), strict=True)
    assert report.loaded == list(source)
    assert_holds(bare, source)
    assert load_weights(bare, model.state_dict(), strict=True).loaded == list(source)


@pytest.mark.parametrize("drop", ["fc", "fc.", ".fc", "fc.*", ["fc"], {"module.fc."}, iter(["fc"])])
def test_drop_matches_whole_names_however_it_is_typed(drop):
    landing = {"module.fc.w": None, "module.fc2.w": "fc2.w", "module.a.fc.w": "a.fc.w"}
    report = assert_lands(["fc.w", "fc2.w", "a.fc.w"], landing, drop=drop)
    assert (report.missing, report.unexpected) == (["fc.w"], [])


@pytest.mark.parametrize(
    "old", ["enc", "enc.", "module.enc.", "_orig_mod.enc", "module._orig_mod.enc"]
)
@pytest.mark.parametrize("new", ["net", "net.", "module.net."])
def test_rename_matches_with_or_without_wrappers_and_dots(old, new):
    landing = {"module._orig_mod.enc.w": "net.w", "module._orig_mod.enc2.w": "enc2.w"}
    assert_lands(["net.w", "enc2.w"], landing, rename={old: new}, strict=True)


@pytest.mark.parametrize(
    ("landing", "options"),
    [
        ({"module.w": "net.w"}, {"rename": {"": "net."}}),
        ({"module.w": "net.module.w"}, {"rename": {"": "net."}}),
        ({"a.w": "b.w", "b.w": "a.w"}, {"rename": {"a": "b", "b": "a"}}),
        ({"a.b.w": "y.w", "a.c.w": "x.c.w"}, {"rename": {"a.b": "y", "a": "x"}}),
        ({"a.gamma": "a.weight"}, {"rename": {"a.gamma": "a.weight"}}),
        ({"q.fc.w": None, "q.w": "w"}, {"drop": "q.fc", "rename": {"q": ""}}),
        ({"q.fc.w": "fc.w", "fc.w": None}, {"drop": "fc", "rename": {"q": ""}}),
        ({"q.module.fc.w": None, "q.module.w": "w"}, {"drop": "q.fc", "rename": {"q": ""}}),
        ({"q.w": "module.w"}, {"rename": {"q": "module"}}),
    ],
)
def test_drop_comes_first_and_the_longest_rename_applies_once(landing, options):
    assert_lands(list(filter(None, landing.values())), landing, strict=True, **options)


@pytest.mark.parametrize("ddp", ["", "module."])
def test_prefixes_tell_a_real_module_attribute_from_a_wrapper(ddp):
    names = ["module.fc.w", "fc.w"]
    assert_lands(names, {f"{ddp}module.fc.w": "module.fc.w", f"{ddp}fc.w": None}, drop="fc")
    assert_lands(names, {f"{ddp}module.fc.w": None, f"{ddp}fc.w": "fc.w"}, drop="module")


@pytest.mark.parametrize("ddp", ["", "module.", "module._orig_mod."])
def test_prefixes_pass_ddps_module_though_the_model_has_one_of_its_own(ddp):
    landing = {"encoder_q.module.w": "module.w", "encoder_q.a.w": "a.w", "encoder_q.fc.w": None}
    landing |= {"encoder_k.module.w": None, "queue": None}
    options = {"drop": ["encoder_q.fc", "encoder_k"], "rename": {"encoder_q.": ""}}
    assert_lands(
        ["module.w", "a.w"], prefixed(ddp, landing), strict=True, ignore="queue", **options
    )


def test_any_model_loads_its_own_keys_from_under_a_prefix_and_any_wrappers():
    generator = random.Random(1)

    def wrappers():
        return "".join(generator.choices(["module.", "_orig_mod."], k=generator.randint(0, 2)))

    for _ in range(300):
        paths = [generator.choices(["module", "a"], k=generator.randint(0, 2)) for _ in range(3)]
        names = sorted({".".join([*path, "w"]) for path in paths})
        prefix = f"{wrappers()}net.{wrappers()}encoder.{wrappers()}"
        landing = {prefix + name: name for name in names}
        assert_lands(names, landing, rename={"net.encoder": ""}, strict=True)


def test_a_model_can_swap_its_own_weights():
    model = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)})
    before = snapshot(model)
    load_weights(model, model.state_dict(), rename={"a": "b", "b": "a"})
    assert torch.equal(model.a.weight, before["b.weight"])
    assert torch.equal(model.b.weight, before["a.weight"])


@pytest.mark.parametrize(
    ("keys", "rename"), [(["a.w", "b.w"], {"b": "a"}), (["a.w", "module.a.w"], None)]
)
def test_a_collision_names_both_keys(keys, rename):
    model = tree("a.w")
    with assert_unchanged(model), pytest.raises(ValueError, match=f"{keys[0]}.*{keys[1]}.*collide"):
        load_weights(model, {key: torch.ones(2) for key in keys}, rename=rename)


@pytest.mark.parametrize("ignore", [["head", "aux."], ("module.head.", "_orig_mod.aux")])
def test_strict_passes_gaps_under_ignore_and_still_reports_them(ignore):
    source = {"a.w": torch.ones(2), "head.w": torch.ones(3), "aux.w": torch.ones(2)}
    report = load_weights(tree("a.w", "head.w", "head.b"), source, strict=True, ignore=ignore)
    assert report.loaded == ["a.w"]
    assert (report.missing, report.unexpected) == (["head.b"], ["aux.w"])
    assert report.mismatched == ["head.w"]


@pytest.mark.parametrize(
    "change", [{"head2.w": None}, {"head2.w": torch.ones(3)}, {"head2.extra": torch.ones(2)}]
)
def test_strict_refuses_any_other_gap(change):
    model = tree("a.w", "head2.w")
    source = {k: v for k, v in (values_for(model) | change).items() if v is not None}
    with assert_unchanged(model), pytest.raises(ValueError, match=r"(?s)strict.*head2"):
        load_weights(model, source, strict=True, ignore="head")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"drop": [1]}, TypeError, "drop.*strings"),
        ({"ignore": "*.bias"}, ValueError, "ignore.*not patterns"),
        ({"rename": "a"}, TypeError, "rename.*mapping"),
        ({"key": ["model"]}, TypeError, "key"),
    ],
)
def test_a_malformed_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        load_weights(tree("a.w"), {"a.w": torch.ones(2)}, **options)


def test_a_blank_option_matches_nothing():
    with pytest.raises(ValueError, match="1 missing: b.w"):
        load_weights(tree("a.w", "b.w"), {"a.w": torch.ones(2)}, drop="", ignore="", strict=True)


def test_an_absurdly_nested_key_is_refused():
    with pytest.raises(ValueError, match="nested more than"):
        load_weights(tree("w"), {"module." * 10**6 + "w": torch.ones(2)})
