"""The global generators as something that a checkpoint can hold."""

import hashlib
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from . import logger
from .seeds import derive_seed, seed_torch_cpu

_VERSION = 1
_ENTRIES = ("version", "python", "numpy", "torch", "accelerator")


class GlobalGenerators:
    """The generators of Python, NumPy, torch and the GPUs in use. It holds nothing itself.

    Args:
        place: This rank's place among those that hold different data, and how many those are.
            None if all ranks do.
    """

    # Each package has its own copy of this class, so they know it by this and not by its type.
    _holds_global_generators = True
    _place: tuple[int, int] | None = None

    def __init__(self, place: tuple[int, int] | None = None) -> None:
        self._place = place

    def _accelerator_in_use(self) -> str | None:
        return _accelerator_type()

    def state_dict(self) -> dict[str, Any]:
        """Return the state, as tensors and plain data that `weights_only=True` accepts."""
        kind = self._accelerator_in_use()
        devices = {kind: accelerator().get_rng_state()} if kind else {}
        for index in _other_gpus_in_use() if kind else ():
            devices[f"cuda:{index}"] = torch.cuda.get_rng_state(index)
        numpy = np.random.get_state(legacy=False)
        state = _pack(random.getstate(), numpy, torch.get_rng_state(), devices)
        return state | {"data_parallel": list(self._place)} if self._place else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the saved streams. The tensors in `state` may be on any device.

        The stream of the device that was current goes to the one that is current now, so call
        `set_device` first. The streams of other GPUs that were in use go back by index.
        """
        _check(state)
        python = state["python"]
        np.random.set_state(_to_arrays(state["numpy"]))
        random.setstate((python["version"], tuple(python["words"].tolist()), python["gauss"]))
        torch.set_rng_state(_own_copy(state["torch"]))
        kind, saved = _accelerator_type(), state["accelerator"]
        if kind and kind in saved:
            _load_accelerator(saved, kind)
        elif saved or self._accelerator_in_use():
            logger.warning(
                "The generators were saved on %s, but this process has %s; only those on the CPU "
                "continue. For the same bits, resume on the same kind of device.",
                next(iter(saved), "no accelerator"),
                kind or "no accelerator",
            )

    def reshard_state(
        self, states: Sequence[Mapping[str, Any]], rank: int, world_size: int
    ) -> dict[str, Any]:
        """Return the state for `rank` in a world of another size, given all saved ranks' states.

        A rank that was there before keeps its streams. A new one gets unrelated streams, which
        depend only on `states` and its rank. No generator is changed. With `group`, a rank is
        known by its place in that group, and of the peers that shared a place the first counts.
        """
        if not states or not 0 <= rank < world_size:
            raise ValueError(
                f"Cannot make a state for rank {rank} of {world_size} from {len(states)} states."
            )
        by_place: dict[int, Mapping[str, Any]] = {}
        for index, state in enumerate(states):
            by_place.setdefault(state.get("data_parallel", [index])[0], state)
        states = [by_place[place] for place in sorted(by_place)]
        rank = self._place[0] if self._place else rank
        if rank < len(states):
            return dict(states[rank])

        digest = hashlib.blake2b()
        for state in states:
            _check(state)
            for tensor in (
                state["python"]["words"],
                state["torch"],
                *state["accelerator"].values(),
            ):
                digest.update(tensor.cpu().numpy().tobytes())
        seed = derive_seed(rank, "new rank", digest.hexdigest())
        cpu = torch.Generator()
        seed_torch_cpu(cpu, seed)
        numpy = np.random.RandomState(type(np.random.get_bit_generator())(seed))  # type: ignore[attr-defined]
        kind = self._accelerator_in_use()
        return _pack(
            random.Random(seed).getstate(),
            numpy.get_state(legacy=False),
            cpu.get_state(),
            {kind: torch.Generator(kind).manual_seed(seed).get_state()} if kind else {},
        )


def accelerator() -> Any:
    """Return the module of the accelerator that this process can use, such as `torch.cuda`.

    Its generators live on the host, so reading or setting one opens no context on its device.
    """
    module = torch.get_device_module()
    if module is torch.cpu or module._is_in_bad_fork():  # Such as a loader's worker.
        return None
    return module if module.is_available() else None


def _accelerator_type() -> str | None:
    module = accelerator()
    return module.__name__.rpartition(".")[2] if module else None


def _other_gpus_in_use() -> list[int]:
    """Return the GPUs besides the current one on which this process has a CUDA context.

    A script can train on "cuda:1", or on several GPUs, without ever calling `set_device`.
    """
    if accelerator() is not torch.cuda:
        return []
    others = set(range(torch.cuda.device_count())) - {torch.cuda.current_device()}
    return sorted(filter(torch._C._cuda_hasPrimaryContext, others))  # type: ignore[attr-defined]


def _load_accelerator(saved: Mapping[str, torch.Tensor], kind: str) -> None:
    module = accelerator()
    # Reading a state starts the accelerator, though no context. Before that, torch only queues
    # `set_rng_state`, and later runs a queued `manual_seed` after it, which would undo it.
    module.get_rng_state()
    for index in range(module.device_count()):
        if (state := saved.get(f"{kind}:{index}")) is not None:
            module.set_rng_state(_own_copy(state), index)
    module.set_rng_state(_own_copy(saved[kind]))


def _pack(
    python: tuple[Any, ...], numpy: Any, cpu: torch.Tensor, accelerator: dict[str, torch.Tensor]
) -> dict[str, Any]:
    version, words, gauss = python
    return {
        "version": _VERSION,
        "python": {"version": version, "words": _to_tensors(np.array(words)), "gauss": gauss},
        "numpy": _to_tensors(numpy),
        "torch": cpu,
        "accelerator": accelerator,
    }


def _check(state: Mapping[str, Any]) -> None:
    if state.get("version", _VERSION) != _VERSION:
        raise ValueError(
            f"This RandomState state has version {state['version']}, but this release of tk "
            f"reads version {_VERSION}; use the release that saved it."
        )
    if missing := [name for name in _ENTRIES if name not in state]:
        raise ValueError(f"This is not the state of a RandomState: it lacks {missing}.")


def _to_tensors(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _to_tensors(item) for name, item in value.items()}
    return torch.from_numpy(value.astype(np.int64)) if isinstance(value, np.ndarray) else value


def _to_arrays(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _to_arrays(item) for name, item in value.items()}
    return value.cpu().numpy().astype(np.uint64) if isinstance(value, torch.Tensor) else value


def _own_copy(state: torch.Tensor) -> torch.Tensor:
    # `set_state` accepts neither a tensor on a GPU nor a view into a larger tensor.
    return state.to("cpu", copy=True)
