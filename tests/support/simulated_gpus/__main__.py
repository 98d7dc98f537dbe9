"""Run a command on simulated GPUs. With no command, only check that this machine can."""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def cuda_headers():
    """Return the folder of CUDA's headers, or exit with what this machine lacks."""
    needs = "The simulated GPUs need"
    if sys.platform != "linux":
        sys.exit(f"{needs} Linux, and this is {sys.platform}.")
    if not shutil.which("g++"):
        sys.exit(f"{needs} g++ 12 or later. Install it, for example with `apt-get install g++`.")
    requirements = " ".join(importlib.metadata.requires("torch"))
    if "-cu13" not in requirements:
        found = importlib.metadata.version("torch")
        sys.exit(f"{needs} a CUDA 13 build of torch, as on PyPI since 2.11. This is torch {found}.")
    return Path(importlib.util.find_spec("nvidia.cu13").submodule_search_locations[0]) / "include"


def build(folder, headers):
    (folder / "crt").mkdir()
    (folder / "crt/host_defines.h").touch()  # runtime.cpp defines what the headers need of it.
    options = ["-std=c++17", "-O1", "-Wall", "-Werror", "-shared", "-fPIC"]
    options += [f"-I{folder}", "-isystem", headers, "-Wl,-soname,libcuda.so.1"]
    sources = sorted(HERE.glob("*.cpp"))
    subprocess.run(["g++", *options, *sources, "-o", folder / "libcuda.so.1"], check=True)
    # torch calls each `torch.backends` entry point at the end of its own import.
    (metadata := folder / "simulated_gpus-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: simulated-gpus\nVersion: 0\n")
    entry = "[torch.backends]\nsimulated_gpus = simulated_gpus.kernels:install\n"
    (metadata / "entry_points.txt").write_text(entry)


def main(command):
    headers = cuda_headers()
    if not command:
        return 0
    with tempfile.TemporaryDirectory(prefix="simulated-gpus-") as name:
        build(Path(name), headers)
        path = [name, str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {
            "TK_SIMULATED_GPUS": name,
            "LD_PRELOAD": f"{name}/libcuda.so.1",
            "PYTHONPATH": os.pathsep.join(path),
            "GLOO_SOCKET_IFNAME": "lo",
            "TORCH_DISABLE_NATIVE_JIT": "1",  # Or torch compiles some kernels for the GPU.
        }
        return subprocess.run(command, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
