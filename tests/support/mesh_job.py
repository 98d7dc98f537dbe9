"""One training job under every kind of parallelism, on four ranks or in one process."""

import contextlib
import os
import signal
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import tk_all as tk
from ranks import outcomes, run_ranks

VOCABULARY, WIDTH, LENGTH, BATCH, MICRO = 23, 16, 6, 8, 2
SAVED, LAST = 2, 3  # Steps.
MESHES = {
    "ddp": {"dp": 4},
    "fsdp2": {"dp": 4},
    "hsdp": {"copy": 2, "shard": 2},
    "tp": {"dp": 2, "tp": 2},
    "fsdp2+tp": {"dp": 2, "tp": 2},
    "pp": {"pp": 2, "dp": 2},
    "fsdp2+pp": {"pp": 2, "dp": 2},
}
FULL_SWEEP = os.environ.get("TK_FULL_SWEEP") == "1"


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)
        self.number, self.key = number, None

    def forward(self, x):
        with contextlib.nullcontext() if self.key is None else tk.seeded(self.key, self.number):
            mask = F.dropout(torch.ones_like(x[:1]), 0.3)  # One, however a schedule cuts the batch.
        return x + mask * self.down(self.up(self.norm(x)).tanh())


class Skipped(nn.Module):
    def forward(self, x, *args, **kwargs):
        return x


class Mlp(nn.Module):
    """With dropout."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(map(Block, range(2)))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}

    def keep_stage(self, stage):
        self.blocks[1 - stage] = Skipped()
        setattr(self, "embed" if stage else "head", Skipped())

    def forward(self, x):
        return self.head(self.blocks[1](self.blocks[0](self.embed(x)))).clone()


def llama():
    import transformers

    class Llama(transformers.LlamaForCausalLM):
        blocks = property(lambda self: self.model.layers)

        def keep_stage(self, stage):
            self.blocks[1 - stage] = Skipped()
            if stage:
                self.model.embed_tokens = Skipped()
            else:
                self.model.norm = self.lm_head = Skipped()

        def forward(self, x):
            hidden = self.model(inputs_embeds=self.model.embed_tokens(x), use_cache=False)
            return self.lm_head(hidden.last_hidden_state).clone()

    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 24}
    options = {"num_hidden_layers": 2, "num_attention_heads": 2, "attn_implementation": "eager"}
    model = Llama(transformers.LlamaConfig(**sizes, **options))
    model.plan = {
        **{f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
        **{f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
        **{name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")},
    }
    return model


MODELS = {"mlp": Mlp, "llama": llama}


def samples():
    """Inputs and targets, of which each sample has another number."""
    tokens = torch.randint(VOCABULARY, (32, LENGTH + 1), generator=torch.Generator().manual_seed(1))
    ignored = torch.arange(LENGTH) > torch.arange(32)[:, None] * 5 % LENGTH
    return torch.utils.data.TensorDataset(tokens[:, :-1], tokens[:, 1:].masked_fill(ignored, -100))


def summed_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def count_targets(micro_batch):
    return (micro_batch[1] != -100).sum()


def set_dropout_key(model, key):
    for module in model.modules():
        if isinstance(module, Block):
            module.key = key


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().clone()


class Job:
    """With `layout=None` it is one plain process."""

    def __init__(self, kind, layout, device, meshes=None):
        tk.seed_everything(0)
        self.model = model = MODELS[kind]().to(device)
        self.group = self.stages = self.schedule = None
        if layout:
            self._split(layout, meshes[layout], device)
        tk.seed_everything(0, per_rank=True, group=self.group)
        optimizer = tk.build_optimizer(model, {"lr": 1e-2, "no_decay": True})
        self.loader = tk.Loader(
            samples(), BATCH, micro_batch_size=MICRO, shuffle=True, seed=0, group=self.group
        )
        self.state = {
            "model": self.model,
            "optimizer": optimizer,
            "loader": self.loader,
            "meters": tk.Meters(group=self.group),
            "random": tk.RandomState(group=self.group),
        }
        self.device = device

    def _split(self, layout, mesh, device):
        model = self.model
        self.group = None if layout == "hsdp" else mesh["dp"].get_group()
        if "pp" in layout:
            self.stages = mesh["pp"].get_group()
            model.keep_stage(self.stages.rank())
        blocks = [block for block in model.blocks if not isinstance(block, Skipped)]
        for block in blocks if "tp" in layout else ():
            parallelize_module(block, mesh["tp"], model.plan)
        for module in (*blocks, model) if "sdp" in layout else ():
            fully_shard(module, mesh=mesh if layout == "hsdp" else mesh["dp"])
        if layout == "ddp":
            self.model = tk.parallelize(model)
        if self.stages:
            from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

            # Without these examples, a stage's first step draws dropout masks to find the shapes.
            tokens = torch.zeros(1, LENGTH, dtype=torch.long, device=device)
            hidden = torch.zeros(1, LENGTH, WIDTH, device=device, requires_grad=True)
            logits = torch.zeros(1, LENGTH, VOCABULARY, device=device, requires_grad=True)
            ends = [(tokens, hidden), (hidden, logits)][number := self.stages.rank()]
            stage = PipelineStage(model, number, 2, hidden.device, *ends, group=self.stages)
            # The schedule divides the gradients by its number of micro-batches.
            self.schedule = ScheduleGPipe(
                stage, MICRO, lambda *pair: summed_loss(*pair) * MICRO / self._targets
            )

    def backward(self, micro_batches, fixed_dropout=False):
        micro_batches = tk.to_device(micro_batches, self.device)
        loop = tk.accumulate(self.model, micro_batches, weight=count_targets, group=self.group)
        for index, (inputs, targets) in loop:
            set_dropout_key(self.model, index if fixed_dropout else None)
            self._targets = count_targets((inputs, targets))
            if self.schedule is None:
                (summed_loss(self.model(inputs), targets) / self._targets).backward()
            elif self.stages.rank() == 0:
                self.schedule.step(inputs)
            else:
                self.schedule.step(target=targets)
            self.state["meters"].update(targets=self._targets)

    def train(self, until):
        for micro_batches in self.loader.steps(until):
            self.backward(micro_batches)
            if self.stages:
                own = tk.clip_grads(self.model, torch.inf)
                norm = tk.all_gather(own[None], group=self.stages).norm()
                nn.utils.clip_grads_with_norm_(self.model.parameters(), 0.5, norm)
            else:
                tk.clip_grads(self.model, 0.5)
            self.state["optimizer"].step()
            self.state["optimizer"].zero_grad()

    def values(self):
        """Return this stage's weights and moments, by name."""
        moments = self.state["optimizer"].state
        return {
            name: [whole(p), *map(whole, moments[p].values())]
            for name, p in tk.unwrap(self.model).named_parameters()
        }


def plain_gradients(kind, device):
    """Return the gradient of the first batch's loss, with neither tk's loop nor its sums."""
    job = Job(kind, None, device)
    micro_batches = tk.to_device(next(iter(job.loader)), device)
    if kind == "llama":  # It has no dropout, so the batch can go in whole.
        micro_batches = [[torch.cat(tensors) for tensors in zip(*micro_batches, strict=True)]]
    loss = 0
    for index, (inputs, targets) in enumerate(micro_batches):
        set_dropout_key(job.model, index)
        loss += summed_loss(job.model(inputs), targets)
    (loss / sum(map(count_targets, micro_batches))).backward()
    return {name: whole(parameter.grad) for name, parameter in job.model.named_parameters()}


def _start(device):
    tk.set_deterministic(True)
    warnings.filterwarnings("error", ".*accumulate")
    made = {
        shape: init_device_mesh(device, [n for _, n in shape], mesh_dim_names=[*dict(shape)])
        for shape in dict.fromkeys(tuple(sizes.items()) for sizes in MESHES.values())
    }
    return {layout: made[tuple(sizes.items())] for layout, sizes in MESHES.items()}


def _until_killed(cases, device, folder, expected):
    meshes, results = _start(device), {}
    for kind, layout in cases:
        job = Job(kind, layout, device, meshes)
        job.backward(next(iter(job.loader)), fixed_dropout=True)
        found = {name: whole(p.grad) for name, p in tk.unwrap(job.model).named_parameters()}
        assert_close(found, {name: expected[kind][name] for name in found}, msg=_in(kind, layout))

        job = Job(kind, layout, device, meshes)
        with tk.Checkpointer(folder / f"{kind}-{layout}", job.state) as checkpoints:
            job.train(SAVED)
            checkpoints.save(SAVED)
        saved = job.values()
        job.train(LAST)
        results[kind, layout] = saved, job.values(), job.state["meters"].flush("sum")
    torch.save(results, folder / f"{dist.get_rank()}.pt")
    with contextlib.suppress(RuntimeError):  # A faster rank may be dead before this returns.
        tk.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def _in(*case):
    return lambda text: f"{case}: {text}"


def saved_values(folder, case):
    """Return the weights and moments of all stages, as they were at the save."""
    by_rank = (torch.load(folder / f"{rank}.pt")[case][0] for rank in range(4))
    return {name: tensors for stage in by_rank for name, tensors in stage.items()}


def restored(folder, case, layout, device, meshes=None):
    job = Job(case[0], layout, device, meshes)
    with tk.Checkpointer(folder / "-".join(case), job.state) as checkpoints:
        assert checkpoints.restore() == SAVED
    found, expected = job.values(), saved_values(folder, case)
    assert_close(found, {n: expected[n] for n in found}, rtol=0, atol=0, msg=_in(*case, layout))
    job.train(LAST)
    # Every target counts once, before and after the restore.
    assert job.state["meters"].flush("sum") == torch.load(folder / "0.pt")[case][2], (case, layout)
    return job


def _resume(cases, device, folder):
    meshes, layouts = _start(device), list(MESHES)
    unbroken = torch.load(folder / f"{dist.get_rank()}.pt")
    for case in cases:
        job = restored(folder, case, case[1], device, meshes)
        assert_close(job.values(), unbroken[case][1], rtol=0, atol=0, msg=_in(*case))
        restored(folder, case, layouts[layouts.index(case[1]) - 2], device, meshes)


def check(cases, device, folder, expected):
    """Compare the gradients with `expected`, then kill, resume, and restore on another mesh."""
    backend = "nccl" if device == "cuda" else "gloo"
    for ended in outcomes(
        _until_killed, 4, cases, device, folder, expected, backend=backend, timeout=600
    ):
        assert ended.error is None, ended.error
        assert ended.exit_code == -signal.SIGKILL
    run_ranks(_resume, 4, cases, device, folder, backend=backend, timeout=600)


def _train_on(mesh, **options):
    tk.seed_everything(0, deterministic=True)
    model, group = Mlp().to(device := mesh.device_type), mesh.get_group()
    for module in *model.blocks, model:
        fully_shard(module, mesh=mesh, **options)
    # A simulated GPU runs the CPU's fused kernel, whose rounding tk corrects only on the CPU.
    fused = device == "cpu" or "offload_policy" in options
    optimizer = tk.build_optimizer(model, {"lr": 1e-2, "weight_decay": 0.1, "fused": fused})
    loader = tk.Loader(samples(), 12, micro_batch_size=2, device=device, group=group)
    for micro_batches in loader.steps(4):
        loop = tk.accumulate(model, micro_batches, weight=count_targets, group=group)
        for index, (inputs, targets) in loop:
            set_dropout_key(model, index)
            summed_loss(model(inputs).float(), targets).backward()
        assert tk.clip_grads(model, 0.5) > 0.5
        optimizer.step()
        optimizer.zero_grad()
    return [whole(parameter.to(device)) for parameter in model.parameters()]


def train_on_one_two_and_three_ranks(device):
    """Check that FSDP2 ends with the same bits on each. Call it on three ranks."""
    meshes = [DeviceMesh(device, ranks) for ranks in ([0, 1, 2], [0, 1], [0])]
    half = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    for options in half, {"offload_policy": CPUOffloadPolicy()} if device == "cuda" else {}:
        first, *others = (_train_on(mesh, **options) for mesh in meshes if mesh.get_coordinate())
        for other in others:
            assert_close(other, first, rtol=0, atol=0)
