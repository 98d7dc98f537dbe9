"""Each CUDA operator of aten runs its CPU kernel on the same memory.

Allocation, views, copies, streams and generators stay torch's own CUDA code.
"""

import functools
import warnings

import torch
from torch import _C, Tensor

from simulated_gpus import library

aten = torch.ops.aten
CPU = torch.device("cpu")
GPUS = 4  # As in runtime.cpp.
CYCLES_PER_SECOND = 2e9
# Prefixes of the operators that launch no kernel, and so work as they are.
NATIVE = ("empty", "resize", "set_", "record_stream", "is_pinned", "_pin_memory", "is_set_to")
NATIVE += ("_local_scalar_dense", "_efficientzerotensor", "_nested", "_fused_sdp", "_to_sparse")
# Operators that may be given CPU tensors, of indices or lengths, beside CUDA tensors.
TAKE_CPU_TENSORS = ("index.", "_index_put_impl_", "_ctc_loss", "_foreach_addc")
# Operators whose overload for two tensors refuses a Python number.
TAKE_NUMBERS = ("bitwise", "remainder", "fmod", "copysign")
# On a GPU the host waits for these, to learn the result or its shape.
SYNCHRONIZING = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}

_registered = torch.library.Library("aten", "IMPL")
_on_cpu = _C.DispatchKeySet(_C.DispatchKey.CPU)


def install():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns when a kernel is replaced.
        for name in _C._dispatch_get_all_op_names():
            if name.startswith("aten::") and _launches_a_kernel(name):
                _registered.impl(name, functools.partial(_run, name[6:]), "CUDA")
        for name in "convolution", "convolution_backward":
            _registered.impl(name, functools.partial(_run, name), "CUDA")
        _registered.impl("copy_", _copy, "CUDA")
        _registered.impl("native_dropout", _dropout, "CUDA")
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda._raw_device_count_nvml = lambda: GPUS  # NVML would count the real ones.
    torch.cuda._sleep = _sleep


def _launches_a_kernel(name):
    if name[6:].startswith(NATIVE) or name[6:] in ("native_dropout", "convolution_backward"):
        return False  # `install` registers the last two itself.
    if not _C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
        return False
    results = _C._get_schema(name.partition(".")[0], name.partition(".")[2]).returns
    return not any(result.alias_info and not result.alias_info.is_write for result in results)


@functools.cache
def _describe(name):
    base, _, overload = name.partition(".")
    operator = getattr(getattr(aten, base), overload or "default")
    names = [argument.name for argument in operator._schema.arguments]
    return operator, "generator" in names, bool(SYNCHRONIZING & set(operator.tags))


def _alias(tensor):
    """Return a CPU tensor on the memory of a CUDA tensor."""
    storage = tensor.untyped_storage()
    if not storage.nbytes():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)
    memory = _C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
    alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    return alias.conj() if tensor.is_conj() else alias


def _launch(index):
    library().simulator_before_kernel(index, _C._cuda_getCurrentRawStream(index))


class _Call:
    """Takes one call's arguments to the CPU, and its results back."""

    def __init__(self):
        self.originals, self.gpus, self.on_the_cpu = {}, set(), False

    def lower(self, value):
        if isinstance(value, Tensor):
            if not value.is_cuda:
                self.on_the_cpu |= value.dim() > 0
                return value
            self.gpus.add(value.get_device())
            alias = _alias(value)
            self.originals[id(alias)] = value, alias
            return alias
        if isinstance(value, list | tuple):
            return [self.lower(item) for item in value]
        if isinstance(value, torch.device) and value.type == "cuda":
            self.gpus.add(torch.cuda.current_device() if value.index is None else value.index)
            return CPU
        return value

    def lift(self, result, gpu):
        if isinstance(result, list | tuple):
            return type(result)([self.lift(item, gpu) for item in result])
        if not isinstance(result, Tensor):
            return result
        if id(result) not in self.originals:
            tensor = torch.empty_like(result, device=gpu)
        elif (tensor := self.originals[id(result)][0]).shape != result.shape:
            tensor.resize_(result.shape)  # An `out=` that the kernel has resized.
        else:
            return tensor
        _launch(gpu)  # Deterministic mode fills new memory.
        _alias(tensor).copy_(result)
        return tensor


def _run(name, *args, **kwargs):
    operator, draws, synchronizes = _describe(name)
    call = _Call()
    on_cpu = call.lower(args), {key: call.lower(value) for key, value in kwargs.items()}
    if len(call.gpus) > 1 or (call.on_the_cpu and not name.startswith(TAKE_CPU_TENSORS)):
        if name.startswith("_foreach"):
            return operator.redispatch(_on_cpu, *args, **kwargs)  # One tensor at a time.
        raise RuntimeError(f"{name}: Expected all tensors to be on the same device")
    [gpu] = call.gpus
    _launch(gpu)
    if name.startswith("index."):
        synchronizes = call.on_the_cpu or _has_mask(args[1])
    elif name == "_index_put_impl_":
        synchronizes = call.on_the_cpu or (_has_mask(args[1]) and args[2].is_cuda)
    if synchronizes:
        torch.cuda.current_stream(gpu).synchronize()
    if draws:
        on_cpu[1]["generator"] = _cpu_generator(kwargs.get("generator"), gpu)
    if name.startswith(TAKE_NUMBERS):
        operator = operator.overloadpacket  # A wrapped number reaches Python as a plain one.
    return call.lift(operator(*on_cpu[0], **on_cpu[1]), gpu)


def _has_mask(indices):
    return any(index is not None and index.dtype is torch.bool for index in indices)


def _cpu_generator(generator, gpu):
    """As on a GPU, the draws depend on the seed and the offset alone, and move the offset."""
    generator = generator or torch.cuda.default_generators[gpu]
    if generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + 4)
    return torch.Generator().manual_seed(hash((seed, offset)) % 2**63)


def _dropout(tensor, probability, train):
    # The CPU's kernel takes no generator, and would draw from the CPU's own.
    keep = 1 if train is False else 1 - probability
    mask = torch.empty_like(tensor, dtype=torch.bool).bernoulli_(keep)
    return tensor * mask * (1 / keep if keep else 0), mask


def _copy(to, source, non_blocking=False):
    if not isinstance(source, Tensor):
        return to.fill_(source)
    if to.device == source.device:
        layouts = [(t.dtype, t.shape, t.is_conj(), t.is_contiguous()) for t in (to, source)]
        if layouts[0] != layouts[1] or not to.is_contiguous():
            _launch(to.get_device())
            _alias(to).copy_(_alias(source))
            return to
    # torch's own code for every device, which ends in cudaMemcpyAsync.
    return aten.copy_.default.redispatch(_on_cpu, to, source, non_blocking)


def _sleep(cycles):
    stream = torch.cuda.current_stream().cuda_stream
    library().simulator_sleep(stream, cycles / CYCLES_PER_SECOND)
