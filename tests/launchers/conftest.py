"""Real launchers. These tests need root, and fail if a launcher is not installed."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

PROGRAMS = ["slurmctld", "slurmd", "srun", "munged", "mpirun", "ip", "unshare", "nsenter"]
PACKAGES = "slurmctld slurmd slurm-client munge iproute2 openmpi-bin"
NAMESPACES = ["--net", "--mount", "--uts", "--ipc", "--pid"]
ADDRESSES = {"head": "127.0.0.1", "n1": "127.0.0.11", "n2": "127.0.0.12"}

CONFIG = """\
ClusterName=tk
SlurmctldHost=head
SlurmUser=root
# A requeued job waits until its old credential has expired.
AuthInfo=socket={folder}/munge.sock,cred_expire=5
StateSaveLocation={folder}/controller
SlurmctldPidFile={folder}/controller.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
MessageTimeout=60
ReturnToService=2
# The nodes claim more CPUs than the machine may have.
SlurmdParameters=config_overrides
NodeName=n1 Port=6821 CPUs=4
NodeName=n2 Port=6822 CPUs=4
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=all Nodes=n1,n2 Default=YES
PartitionName=grace Nodes=n1,n2 GraceTime=120
PartitionName=urgent Nodes=n1,n2 PriorityTier=2
"""

# Process 1 of the cluster. It ends when its input closes, which happens even if pytest is killed,
# and the kernel then ends every other process in the namespace.
BOOT = """\
set -e
hostname head
mount --bind hosts /etc/hosts
ip link set lo up
# getaddrinfo(AI_ADDRCONFIG), which Slurm uses, does not count 127.0.0.1 as an address.
ip address add 127.0.0.11/8 dev lo
mungekey --keyfile="$PWD/munge.key"
munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.sock" --log-file="$PWD/munge.log" \\
    --pid-file="$PWD/munge.pid" --seed-file="$PWD/munge.seed"
slurmctld -D &
slurmd -D -N n1 &
slurmd -D -N n2 &
touch booted
read -r _
"""


def pytest_configure(config):
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        raise pytest.UsageError(
            f"The launcher tests need {', '.join(missing)}. On Debian: "
            f"apt-get install --no-install-recommends {PACKAGES}"
        )
    if os.geteuid() != 0:
        raise pytest.UsageError("The launcher tests need root, to start a private Slurm cluster.")


class Slurm:
    """A cluster of the nodes n1 and n2, with four CPUs each.

    It shares the machine's files, but has its own network, which is only a loopback device, and its
    own process ids: signal its processes with `scancel`, or with `run("kill", ...)`.
    """

    def __init__(self, folder, boot, environment):
        self.folder, self._environment = folder, environment
        spaces = f"/proc/{boot.pid}/ns"
        self._enter = ["nsenter", f"--target={boot.pid}", *NAMESPACES[:-1]]
        self._enter.append(f"--pid={spaces}/pid_for_children")

    def start(self, *command, cwd=None, env=None, **options):
        """Start any command inside the cluster, and return its `Popen`. `env` adds variables."""
        return subprocess.Popen(
            [*self._enter, "env", f"--chdir={cwd or self.folder}", *map(str, command)],
            env=self._environment | (env or {}),
            stdin=subprocess.DEVNULL,
            text=True,
            **options,
        )

    def run(self, *command, check=True, timeout=120, **options):
        """Run any command inside the cluster, and return its `CompletedProcess`."""
        process = self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as expired:
            process.kill()
            pytest.fail(
                f"{command} still ran after {timeout} s:\n{expired.stdout}\n{expired.stderr}"
            )
        assert not (check and process.returncode), f"{command} failed:\n{output}\n{errors}"
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def submit(self, script, *options, cwd, env=None):
        """Submit shell commands as a batch job, and return its id. They write to `cwd`/job.log."""
        log = ["--output=job.log", "--open-mode=append"]
        command = ["sbatch", "--parsable", *log, *options, f"--wrap={script}"]
        return self.run(*command, cwd=cwd, env=env).stdout.strip()

    def state(self, job):
        """Return a job's state, such as PENDING, RUNNING or COMPLETED."""
        return self.run("squeue", "-h", "--states=all", "-o%T", f"--jobs={job}").stdout.strip()

    def wait(self, job, timeout=120):
        """Wait for a job to end, and return its last state."""
        ends = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"}
        self.until(lambda: self.state(job) in ends, f"job {job} to end", timeout)
        return self.state(job)

    def requeue(self, job):
        """Stop a running job as preemption does. It starts again once its credential has expired.

        Do not force an earlier start: a node refuses a credential from the second in which it
        revoked the old one, and the job fails.
        """
        self.run("scontrol", "requeue", job)

    def until(self, condition, what, timeout=120, pause=0.1):
        """Wait until `condition()` is true, or fail with the end of the cluster's log."""
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline:
                pytest.fail(f"Waited {timeout} s for {what}. {self.log()}")
            time.sleep(pause)

    def log(self):
        return f"Slurm's log ends:\n{(self.folder / 'log').read_text()[-3000:]}"


@contextlib.contextmanager
def _cluster(folder):
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    # Slurm 22 would otherwise ask systemd for a cgroup.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    # torch warns unless it can also look up the IPv6 form of an address.
    names = [f"{ip} {name}\n::ffff:{ip} {name}\n" for name, ip in ADDRESSES.items()]
    (folder / "hosts").write_text("".join(names) + "127.0.0.1 localhost\n")
    # The tests may themselves run in a job of some other cluster.
    foreign = ("SLURM", "SBATCH", "SRUN", "OMPI", "PMI", "MASTER_", "RANK", "LOCAL_", "WORLD_")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(foreign)}
    environment |= {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            ["unshare", *NAMESPACES, "--kill-child", "--mount-proc", "bash", "-c", BOOT],
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
        ) as boot,
    ):
        cluster = Slurm(folder, boot, environment)
        cluster.until(lambda: (folder / "booted").exists() or boot.poll() is not None, "the boot")
        assert boot.poll() is None, (folder / "log").read_text()
        idle = ["sinfo", "--noheader", "--states=idle", "--responding", "--format=%D"]
        cluster.until(lambda: cluster.run(*idle, check=False).stdout.strip() == "2", "two nodes")
        yield cluster


@pytest.fixture(scope="session")
def slurm():
    # Not tmp_path, which can be too long for the name of a socket.
    with tempfile.TemporaryDirectory(prefix="tk-slurm-") as name, _cluster(Path(name)) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def python(slurm):
    """The path of a `python` that has imported torch already, for use inside the cluster."""
    tool, path = Path(__file__).with_name("warm_python.py"), slurm.folder / "python"
    socket = slurm.folder / "python.sock"
    path.write_text(f'#!/bin/sh\nexec {sys.executable} -IS {tool} run {socket} "$@"\n')
    path.chmod(0o755)
    support = [str(tool.parents[1] / "support"), os.environ.get("PYTHONPATH", "")]
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, support))}
    server = slurm.start(sys.executable, tool, "serve", socket, env=variables)
    slurm.until(socket.exists, "the warm Python")
    yield path
    server.kill()
    server.wait()


@pytest.fixture(autouse=True)
def _cancel_leftover_jobs(request):
    """Keep a failed test's jobs from holding the nodes."""
    cluster = request.getfixturevalue("slurm") if "slurm" in request.fixturenames else None
    yield
    if cluster:
        cluster.run("scancel", "--user=root")
