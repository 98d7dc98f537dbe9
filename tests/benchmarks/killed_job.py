"""One attempt of the job that bench_kills.py kills: python killed_job.py CONTENDER.

It prints an empty line after its imports, then each step's number, seconds and samples as JSON.
Each contender imports its own libraries, since every attempt pays for that.
"""

import io
import json
import random
import sys
import time
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import torch._dynamo  # Any optimizer imports it.
from torch import nn

SHARDS, EACH, BATCH = 30, 256, 32
STEPS, SAVE_EVERY, LOG_EVERY, KEEP = SHARDS * EACH // BATCH, 40, 5, 3
BUCKET, KEYS = "job", [f"shards/{shard:03}.tar" for shard in range(SHARDS)]


def mlp():
    hidden = nn.Linear(3 * 32 * 32, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(2048, 10))


def decode(sample):
    left, top = random.randrange(33), random.randrange(33)
    picture = PIL.Image.open(io.BytesIO(sample["jpg"]))
    small = np.array(picture.reduce(7, (left, top, left + 224, top + 224)))
    return torch.from_numpy(small) / 255, int(sample["cls"]), int(sample["__key__"])


def update(step, model, optimizer, batch, backward=torch.Tensor.backward):
    x, y, samples = batch
    start = time.perf_counter()
    loss = nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    backward(loss)
    optimizer.step()
    print(json.dumps([step, time.perf_counter() - start, samples.tolist()]), flush=True)
    return loss


def with_tk():
    import boto3  # noqa: F401 (tk would import it later; it counts as an import for all)

    import tk_all as tk

    print(flush=True)
    run, meters = tk.Run("run", carry_rows=True), tk.Meters()
    tk.seed_everything(0)
    model = mlp()
    optimizer = tk.build_optimizer(model, {"lr": 1e-3})
    places = {"cache": "cache", "indexes": f"s3://{BUCKET}/indexes"}
    data = tk.Files(f"s3://{BUCKET}/shards", transform=decode, **places)
    loader = tk.Loader(data, BATCH, shuffle=True, seed=0, num_workers=1)
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    state |= {"rng": tk.RandomState(), "meters": meters, "run": run}
    checkpoints = tk.Checkpointer(f"s3://{BUCKET}/tk", state, every_steps=SAVE_EVERY, keep=KEEP)
    with run, checkpoints:
        checkpoints.restore()
        for batch in loader.steps(STEPS):
            meters.update(loss=update(loader.step, model, optimizer, batch), n=BATCH)
            if loader.step % LOG_EVERY == 0:
                run.log(loader.step, meters.flush())
            checkpoints.maybe_save(loader.step)


class Copies:
    """accelerate's checkpoint folders in the bucket. `last` names one that is complete."""

    def __init__(self, s3, prefix):
        self.s3, self.prefix = s3, prefix

    def upload(self, folder, step):
        for path in folder.iterdir():
            self.s3.upload_file(str(path), BUCKET, f"{self.prefix}/{step}/{path.name}")
            path.unlink()
        self.s3.put_object(Bucket=BUCKET, Key=f"{self.prefix}/last", Body=str(step))
        for key in self._keys(step - KEEP * SAVE_EVERY):
            self.s3.delete_object(Bucket=BUCKET, Key=key)

    def download(self, folder):
        try:
            step = int(self.s3.get_object(Bucket=BUCKET, Key=f"{self.prefix}/last")["Body"].read())
        except self.s3.exceptions.NoSuchKey:
            return 0
        folder.mkdir()
        for key in self._keys(step):
            self.s3.download_file(BUCKET, key, str(folder / Path(key).name))
        return step

    def _keys(self, step):
        listing = self.s3.list_objects_v2(Bucket=BUCKET, Prefix=f"{self.prefix}/{step}/")
        return [item["Key"] for item in listing.get("Contents", [])]


def with_peers(resampled):
    import accelerate
    import boto3
    import webdataset

    print(flush=True)
    accelerator, s3 = accelerate.Accelerator(cpu=True), boto3.client("s3")
    accelerate.utils.set_seed(0)
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    # webdataset reads these with curl, which starts far sooner than `pipe:aws s3 cp`.
    urls = [s3.generate_presigned_url("get_object", {"Bucket": BUCKET, "Key": key}) for key in KEYS]
    if resampled:
        data = webdataset.WebDataset(urls, resampled=True, shardshuffle=False).shuffle(1000)
    else:
        data = webdataset.WebDataset(urls, shardshuffle=SHARDS, detshuffle=True, seed=0)
        data = data.compose(webdataset.detshuffle(1000, seed=0))
    loader = torch.utils.data.DataLoader(data.map(decode), BATCH, num_workers=1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    copies, folder = Copies(s3, "resampled" if resampled else "skipping"), Path("checkpoint")
    if done := copies.download(folder):
        accelerator.load_state(folder)
        if not resampled:
            loader = accelerator.skip_first_batches(loader, done)
    total = 0.0
    with Path("metrics.jsonl").open("w") as log:
        for step, batch in zip(range(done + 1, STEPS + 1), loader, strict=False):
            total += update(step, model, optimizer, batch, accelerator.backward).item()
            if step % LOG_EVERY == 0:
                print(json.dumps({"step": step, "loss": total / LOG_EVERY}), file=log)
                total = 0.0
            if step % SAVE_EVERY == 0:
                accelerator.save_state(folder)
                copies.upload(folder, step)


CONTENDERS = {
    "skipping": lambda: with_peers(resampled=False),
    "resampled": lambda: with_peers(resampled=True),
    "tk": with_tk,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    CONTENDERS[sys.argv[1]]()
