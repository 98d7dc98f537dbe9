"""ResNet-50 with bf16 autocast, on random pictures: the job that test_gpu_resnet.py kills."""

import argparse

import torch
from torchvision.models.resnet import Bottleneck, ResNet, resnet50

import tk_all as tk


class Pictures:
    def __init__(self, count, size):
        self.count, self.size = count, size

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.randn(3, self.size, self.size), index % 10


parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
parser.add_argument("--small", action="store_true", help="one thin block in each stage")
options = parser.parse_args()
batch, size = (2, 32) if options.small else (64, 224)

world = tk.init()
run, meters = tk.Run(options.out), tk.Meters()
tk.seed_everything(0, deterministic=True)
model = ResNet(Bottleneck, [1] * 4, 10, width_per_group=4) if options.small else resnet50()
model.to(world.device, memory_format=torch.channels_last)
data = Pictures(4 * batch, size)
loader = tk.Loader(data, batch, shuffle=True, seed=0, num_workers=2, device=world.device)
optimizer = tk.build_optimizer(model, {"name": "AdamW", "lr": 1e-3})
ema = tk.EMA(model, 0.9)
state = {"model": model, "optimizer": optimizer, "ema": ema, "loader": loader}
state |= {"meters": meters, "run": run, "rng": tk.RandomState()}

with run, tk.Checkpointer(run.dir / "checkpoints", state, every_steps=3) as checkpoints:
    step = checkpoints.restore()
    for x, y in loader.steps(7):
        with torch.autocast(world.device.type, torch.bfloat16):
            scores = model(x.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(scores, y)
        optimizer.zero_grad()
        loss.backward()
        tk.clip_grads(model, 1.0)
        optimizer.step()
        ema.update()
        meters.update(loss=loss, n=len(y))
        step += 1
        if step % 2:
            run.log(step, meters.flush())
        checkpoints.maybe_save(step)
    checkpoints.save(step)
