"""peft's adapter files, whose keys lack the adapter's name and which hold no base weights."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from tk_ckpt._weights.formats.paths import read_json
from tk_ckpt._weights.model import ModelIndex

_WRAPPER = "base_model.model."  # In every file, also if the model has no PeftModel around it.
# These change what the same weights compute, and no shape shows them.
_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")


def convert(
    state: dict[str, Any], model: ModelIndex, source: Path | None
) -> tuple[dict[str, Any], set[str]] | None:
    """If `state` is an adapter's, return it under the model's names, and the base model's names."""
    foreign = state.keys() - model.slots.keys()
    for prefix, module in model.modules.items() if foreign and "peft" in sys.modules else ():
        if not isinstance(configs := getattr(module, "peft_config", None), dict):
            continue
        keys = {name: dict(_file_keys(model, prefix, name)) for name in configs}
        fitting = [
            name
            for name, names in keys.items()
            # A file of base weights has the keys of `modules_to_save` too.
            if any(".modules_to_save." not in names[key] for key in foreign & names.keys())
        ]
        if not fitting:
            continue
        found = (getattr(part, "active_adapters", None) for part in module.modules())
        active = next((names for names in found if isinstance(names, list)), [])
        chosen = list(configs) if len(configs) == 1 else active
        if len(chosen) != 1 or chosen[0] not in fitting:
            raise ValueError(
                f"The source is a peft adapter that fits the model's {fitting}, and the active "
                f"ones are {active}. Choose one with model.set_adapter(name)."
            )
        if source:
            _check_scaling(configs[chosen[0]], source if source.is_dir() else source.parent)
        names = keys[chosen[0]]
        return {names.get(k, k): v for k, v in state.items()}, model.slots.keys() - names.values()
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


def _check_scaling(config: Any, folder: Path) -> None:
    """Refuse an adapter whose `adapter_config.json` scales the weights unlike the model's."""
    saved = read_json(path) if (path := folder / "adapter_config.json").is_file() else {}
    for option in saved.keys() & _SCALING:
        if (saved[option] or None) != ((live := getattr(config, option, None)) or None):
            raise ValueError(
                f"The adapter was trained with {option}={saved[option]!r:.80}, and the model has "
                f"{live!r:.80}, so its outputs would differ. Build the model from {path}. To "
                "rescale the adapter on purpose, pass its tensors as a mapping."
            )
