"""peft's adapter files, whose keys lack the adapter's name and which hold no base weights."""

import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from tk_ckpt._weights.formats.paths import read_json
from tk_ckpt._weights.model import ModelIndex

_WRAPPER = "base_model.model."  # In every file, also if the model has no PeftModel around it.
# These change what the same weights compute, and no shape shows them.
_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")


class Adapter(NamedTuple):
    name: str
    config: Any
    names: dict[str, str]  # From each key that its file may have to the model's name.


def find_adapter(model: ModelIndex, keys: Collection[str]) -> Adapter | None:
    """Return the model's adapter that `keys` are meant for, if they are an adapter file's."""
    if "peft" not in sys.modules:
        return None
    foreign = {key for key in keys if key not in model.slots}
    for prefix, module in model.modules.items() if foreign else ():
        configs = getattr(module, "peft_config", None)
        if not isinstance(configs, dict):
            continue
        fitting = {}
        for name, config in configs.items():
            names = dict(_file_keys(model, prefix, name))
            # A file of base weights has the keys of `modules_to_save` too.
            if any(".modules_to_save." not in names[key] for key in foreign & names.keys()):
                fitting[name] = Adapter(name, config, names)
        if fitting:
            found = (getattr(part, "active_adapters", None) for part in module.modules())
            active = next((names for names in found if isinstance(names, list)), [])
            chosen = list(configs) if len(configs) == 1 else active
            if len(chosen) == 1 and chosen[0] in fitting:
                return fitting[chosen[0]]
            raise ValueError(
                f"The source is a peft adapter that fits the model's {list(fitting)}, and the "
                f"active ones are {active}. Choose one with model.set_adapter(name)."
            )
    return None


def _file_keys(model: ModelIndex, prefix: str, adapter: str) -> Iterator[tuple[str, str]]:
    """Yield the key under which peft saves each tensor of an adapter, with the model's name."""
    # The last such part, since a layer of the base model may have the adapter's name too.
    pattern = re.compile(rf"(.*)\.{re.escape(adapter)}(\..*)?")
    own = [name.removeprefix(prefix) for name in model.slots if name.startswith(prefix)]
    prompt = [name for name in own if name.startswith(f"prompt_encoder.{adapter}.")]
    if prompt == [f"prompt_encoder.{adapter}.embedding.weight"]:
        # Of a larger prompt encoder, the file has only the output.
        yield f"{prefix}prompt_embeddings", prefix + prompt[0]
    for name in own:
        if name in prompt or not (found := pattern.fullmatch(name)):
            continue
        holder = model.modules.get(f"{prefix}{found[1]}.")
        is_pefts = type(holder).__module__.startswith("peft.")
        if not (is_pefts or isinstance(holder, nn.ModuleDict | nn.ParameterDict)):
            continue
        key = found[1].removesuffix(".modules_to_save")
        if not key.endswith(".lora_magnitude_vector"):  # DoRA's is saved without ".weight".
            key += found[2] or ""
        yield prefix + key, prefix + name
        if not key.startswith("base_model."):
            yield prefix + _WRAPPER + key, prefix + name


def check_scaling(adapter: Adapter, source: Path) -> None:
    """Refuse an adapter whose `adapter_config.json` scales the weights unlike the model's."""
    path = (source if source.is_dir() else source.parent) / "adapter_config.json"
    if not path.is_file():
        return
    saved = read_json(path)
    for option in saved.keys() & _SCALING:
        if (saved[option] or None) != ((live := getattr(adapter.config, option, None)) or None):
            raise ValueError(
                f"The adapter was trained with {option}={saved[option]!r:.80}, and the model has "
                f"{live!r:.80}, so its outputs would differ. Build the model from {path}. To "
                "rescale the adapter on purpose, pass its tensors as a mapping."
            )
