"""The names that wrappers add to state-dict keys."""

# torch.compile, activation checkpointing and FSDP1. No model has attributes of these names.
WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def strip_wrappers(key: str) -> str:
    """Return `key` without DDP's leading `module.` and without the other wrappers' names.

    A key alone cannot show that its leading `module.` is a real attribute. Where that matters,
    ask the model.

    Examples:
        >>> strip_wrappers("_orig_mod.module.blocks.0._orig_mod.se_module.weight")
        'blocks.0.se_module.weight'
        >>> strip_wrappers("head.module.weight")
        'head.module.weight'
    """
    *path, leaf = key.split(".")
    path = [name for name in path if name not in WRAPPER_NAMES]
    start = next((i for i, name in enumerate(path) if name != "module"), len(path))
    return ".".join([*path[start:], leaf])
