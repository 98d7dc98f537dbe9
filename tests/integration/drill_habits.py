"""A training script with the habits that people have: `drill_habits.py FOLDER [HABIT ...]`.

With no habit it is sound. An epoch has 4 steps, and the third of the 5 epochs scores best.
"""

import copy
import csv
import itertools
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import tk_all as tk

PENALTIES = [50, 30, 10, 20, 40]
EPOCHS, STEPS = 5, 20


class Points(Dataset):
    def __init__(self, count, noise=0.0):
        self.points = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
        self.noise = noise

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.points[index] + self.noise * torch.randn(4)


class Patience:
    def __init__(self):
        self.best, self.stale = 1000.0, 0


def main(folder, *habits):
    has = set(habits).__contains__
    world = tk.init()
    run, meters = tk.Run(folder), tk.Meters()
    if has("seeds torch alone"):
        torch.manual_seed(0)
    else:
        tk.seed_everything(0, deterministic=True)
    network = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.3), nn.Linear(6, 1)).to(world.device)
    model = tk.parallelize(network)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 99 if has("constant rate") else 1, 0.9)
    loader = tk.Loader(Points(24, 0.1), 6, shuffle=True, seed=0, device=world.device)
    second = tk.Loader(
        Points(42 if has("zip") else 18), 6, shuffle=True, seed=1, device=world.device
    )
    held_out = tk.Loader(Points(12, has("evaluation draws")), 6, device=world.device)
    table = tk.Table(run.dir / "epochs.tsv", ["epoch", "time"], append=has("table appends"))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    state |= {"second": second, "meters": meters, "run": run, "table": table}
    state |= {"rng": tk.RandomState(), "timer": tk.AverageMeter(), "stale": 0, "best": 1000.0}
    if has("held_out in state"):
        state["held_out"] = held_out
    if has("torchmetrics"):
        import torchmetrics

        mean = state["mean"] = torchmetrics.MeanMetric().to(world.device)
    state = {name: entry for name, entry in state.items() if not has(f"without {name}")}
    best, patience, queue, total = 1000.0, Patience(), None, 0.0
    scratch = copy.deepcopy(network).eval()
    if has("unfreezes"):
        network[0].requires_grad_(False)

    @torch.no_grad()
    def evaluate(epoch):
        scratch.load_state_dict(network.state_dict())
        error = sum(scratch(x).square().mean().item() for x in held_out) + PENALTIES[epoch]
        run.log(step, {"held_out": error})
        return {"held_out": error}

    checkpoints = tk.Checkpointer(run.dir / "checkpoints", state, keep=1, best=("held_out", "min"))
    with run, table, checkpoints:
        step = checkpoints.restore()
        others = itertools.cycle(second) if has("cycle") else second.steps()
        if has("zip"):
            others = second
        if has("stock loader"):
            loader = DataLoader(loader.dataset, 6, shuffle=True)
        epochs = range(step // 4, EPOCHS) if has("stock loader") else loader.epochs(EPOCHS)
        for epoch in epochs:
            if has("stops at the top") and state["stale"] >= 1:
                break
            if has("unfreezes") and epoch == 1:
                network[0].requires_grad_(True)
            if has("ends dropout") and epoch == 1:
                network[1].eval()
            if has("schedules at the top"):
                scheduler.step()
            scale = 1 + torch.rand((), device=world.device).item() if has("draws at the top") else 1
            for index, (x, z) in enumerate(zip(loader, others, strict=False)):
                start = time.perf_counter()
                output = model(x + z)
                if has("queue"):
                    queue = output.detach() if queue is None else 0.5 * (queue + output.detach())
                    output = output + queue
                loss = scale * output.square().mean()
                loss.backward()
                step += 1
                if not has("accumulates") or step % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                meters.update(loss=loss, n=len(x))
                total += loss.item()
                if has("torchmetrics"):
                    mean.update(loss.detach())
                if has("times"):
                    state["timer"].update(time.perf_counter() - start)
                    meters.update(step_time=state["timer"].val)
                if has("logs after the save"):
                    checkpoints.maybe_save(step)
                if (index if has("enumerates") else step) % 3 == 0:
                    run.log(step, meters.flush())
                if not has("logs after the save"):
                    checkpoints.maybe_save(step)
                if has("evaluates after maybe_save") and step == 14:
                    evaluate(epoch)

            if has("only the best is lost"):
                checkpoints.save(step)
                run.log(step, {"held_out": PENALTIES[epoch]})
                checkpoints.save(step, {"held_out": PENALTIES[epoch]})
                continue
            if has("evaluates after the save"):
                checkpoints.save(step)
            scores = evaluate(epoch)
            if has("sums in a variable"):
                run.log(step, {"total": total})
                total = 0.0
            if has("torchmetrics"):
                run.log(step, {"mean": mean.compute()})
                mean.reset()
            if world.is_main:
                table.log({"epoch": epoch, "time": time.time() if has("times") else 0})
            if has("own csv"):
                with (run.dir / "own.csv").open("a") as file:
                    csv.writer(file).writerow([epoch, scores["held_out"]])
            if has("own best") and scores["held_out"] < best:
                best = scores["held_out"]
                torch.save(network.state_dict(), run.dir / "best.pt")
            state["stale"] = 0 if scores["held_out"] < state["best"] else state["stale"] + 1
            state["best"] = min(state["best"], scores["held_out"])
            if has("patience object"):
                patience.stale = 0 if scores["held_out"] < patience.best else patience.stale + 1
                patience.best = min(patience.best, scores["held_out"])
                run.log(step, {"stale": patience.stale})
            if not has("schedules at the top") and not has("schedules after the save"):
                scheduler.step()
            checkpoints.save(step, scores)
            if has("schedules after the save"):
                scheduler.step()
            if has("stops at the bottom") and state["stale"] >= 1:
                break
        if has("needs the last scores"):
            run.logger.info("%s", scores)


if __name__ == "__main__":
    main(*sys.argv[1:])
