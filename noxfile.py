"""Every check of the project. `nox` runs those that need no root, model hub or GPU."""

import contextlib
import fcntl
import os
import re
import shutil
import signal
import sys
import sysconfig
import tempfile
import tomllib
from pathlib import Path

import nox

ROOT = Path(__file__).parent
SIX = ["tk-seed", "tk-dist", "tk-ckpt", "tk-optim", "tk-log", "tk-data"]
SEVEN = [*SIX, "tk-all"]
PACKAGE_TESTS = [f"packages/{name}/tests" for name in SIX]
ACROSS_PACKAGES = ["tests/integration", "tests/gpu", "tests/hub", "tests/install"]
SHARED = ["torch", "torchvision", "numpy", "hatchling"]
SHARED += ["pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "psutil"]
PIP_OPTIONS = ["--quiet", "--no-compile", "--disable-pip-version-check"]
QUICK_START = ROOT / "tests/support/quick_start.pth"
SIMULATOR = ["python", "tests/support/simulated_gpus"]
NO_TESTS = 5  # pytest's exit code when it selects nothing.
SCRATCH = tempfile.TemporaryDirectory(prefix="tk-wheels-")
WHEELS = Path(os.environ.setdefault("TK_WHEELS", SCRATCH.name))  # Parallel sessions inherit it.
SIDE_BY_SIDE = "--parallel-worker" in sys.argv

# A shell's background job ignores SIGINT, and the tests of Ctrl-C would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

nox.needs_version = ">=2026.10"
nox.options.reuse_venv = "never"  # pip would keep an older wheel of the same version.
# A plain `nox` runs sessions side by side, in the order of this file, which has the longest first.
# Tests spend some of their time waiting, hence one more than there are cores.
nox.options.allow_parallel = True
nox.options.parallel = 1 if sys.argv[1:] else (os.cpu_count() or 1) + 1


def project(package):
    text = (ROOT / "packages" / package / "pyproject.toml").read_text("utf-8")
    return tomllib.loads(text)["project"]


def extras(package):
    return project(package).get("optional-dependencies", {})


def third_party(*packages):
    """Return the dependencies of those packages, with every extra."""
    optional = [group for name in packages for group in extras(name).values()]
    required = [project(name)["dependencies"] for name in packages]
    return [requirement for group in required + optional for requirement in group]


def requirements(*folders):
    files = [ROOT / folder / "requirements.txt" for folder in folders]
    lines = [line for file in files if file.exists() for line in file.read_text().splitlines()]
    return [wanted for line in lines if (wanted := line.partition("#")[0].strip())]


def site_packages(environment):
    return Path(sysconfig.get_path("purelib", "venv", {"base": environment}))


def install(session, *arguments, into=()):
    pip = ["python", "-m", "pip", *into, "install", *PIP_OPTIONS]
    session.run_install(*pip, *map(str, arguments), silent=True)


@contextlib.contextmanager
def locked(path):
    """Let one session at a time make `path`."""
    with path.with_name(f"{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def share(session, name, wanted, below=()):
    """Let the session see an environment that is installed once, on top of those `below`."""
    home = Path(session.virtualenv.location).parent / f"shared-py3{sys.version_info.minor}-{name}"
    python, stamp = str(home / "bin/python"), home / "installed"
    with locked(home):
        if not stamp.exists() or stamp.read_text().splitlines() != wanted:
            session.run_install(
                sys.executable, "-m", "venv", "--without-pip", str(home), external=True
            )
            (site_packages(home) / "shared.pth").write_text("\n".join(map(str, below)))
            install(session, *wanted, into=["--python", python])
            stamp.write_text("\n".join(wanted))
    (site_packages(session.virtualenv.location) / f"{name}.pth").write_text(
        f"{site_packages(home)}\n"
    )
    return site_packages(home)


def share_torch(session, *pins, quick_start=True):
    """Let the session see one copy of torch, which takes 5 GB, and of the test tools."""
    # pip compiles nothing, so Python must cache what the tests import, or each start takes 10 s.
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    if quick_start:
        shutil.copy(QUICK_START, site_packages(session.virtualenv.location))
    name = re.sub(r"[=*]", "", "-".join(pins)) or "torch"
    return share(session, name, [*SHARED, *pins])


def share_libraries(session):
    """Let the session also see every extra, and all that the tests use."""
    wanted = [*third_party(*SIX), *requirements(*PACKAGE_TESTS, *ACROSS_PACKAGES)]
    share(session, "libraries", sorted(set(wanted)), below=[share_torch(session)])


def wheel(session, package):
    """Return the package's wheel, which is built once in a run of nox."""
    folder = WHEELS / package
    with locked(folder), session.chdir(ROOT / "packages" / package):
        if not folder.exists():
            build = ["python", "-m", "hatchling", "build", "-t", "wheel", "-d", str(folder)]
            session.run_install(*build, env={"TK_PINS": "1"}, silent=True, log=False)
    return next(folder.glob("*.whl"))


def install_wheels(session, *packages):
    """Install all seven by default. With an index, tk-all's pins could find a stranger's."""
    install(session, "--no-index", *(wheel(session, name) for name in packages or SEVEN))


def pytest(session, *arguments, spread=True, under=(), **options):
    """Run tests on all cores, or in one process if other sessions have the other cores."""
    if SIDE_BY_SIDE:
        arguments = "-p", "early_fork", *arguments
    elif spread:
        arguments = "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal", *arguments
    command = [*under, "python", "-m", "pytest", "-q", *arguments, *session.posargs]
    session.run(*command, env={"OMP_NUM_THREADS": "1"}, **options)


def test_package(session, package):
    doctests = ["--doctest-modules", "--pyargs", package.replace("-", "_")]
    pytest(session, f"packages/{package}/tests", *doctests)


def install_together(session):
    share_libraries(session)
    install_wheels(session)


def add_package_session(package):
    def test(session):
        # These two need only torch, so they can run while the libraries are being installed.
        (share_torch if package in ("tk-seed", "tk-dist") else share_libraries)(session)
        install_wheels(session, package)
        test_package(session, package)

    test.__doc__ = f"Test {package} from its own wheel, with its siblings absent."
    nox.session(test, name=package, tags=[package])


@nox.session
def examples(session):
    """Train, kill, resume and drill the examples."""
    install_together(session)
    pytest(session, "tests/integration/examples", "-m", "not long")


@nox.session(tags=SIX)
def lint(session):
    """Run ruff on all code, and check that imports run one way."""
    install(session, "ruff", "import-linter")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    sources = os.pathsep.join(map(str, ROOT.glob("packages/*/src")))
    session.run("lint-imports", "--no-cache", "--no-logo", env={"PYTHONPATH": sources})


@nox.session
def docs(session):
    """Build the manual into site/. A broken link is an error."""
    install(session, *requirements("docs"))
    session.run("mkdocs", "build", "--strict")


add_package_session("tk-dist")


@nox.session(name="simulated-gpus")
def simulated_gpus(session):
    """Test the CUDA and NCCL paths on simulated GPUs. With CI set, it fails where it cannot run."""
    install_together(session)
    lacking = session.run(*SIMULATOR, silent=True, success_codes=[0, 1])
    if lacking:
        (session.error if os.environ.get("CI") else session.skip)(lacking.strip())
    session.env["TK_REQUIRE_GPUS"] = "4"
    pytest(session, "tests/gpu", "-m", "gpus and not long", under=SIMULATOR)


@nox.session
def integration(session):
    """Test the packages together: meshes, drills, the manual's code, GPU tests on gloo."""
    install_together(session)
    folders = "tests/integration", "--ignore=tests/integration/examples", "tests/soak", "tests/gpu"
    pytest(session, *folders, "tests/released", "-m", "not gpus and not long")


for name in ["tk-ckpt", "tk-data", "tk-log", "tk-optim", "tk-seed"]:
    add_package_session(name)


@nox.session(name="install")
def installation(session):
    """Install by path, from wheels and from a git URL, and run outside the checkout."""
    share_libraries(session)
    pytest(session, "tests/install")


@nox.session(tags=SIX)
def types(session):
    """Run mypy on the source, and check that each package declares what it imports."""
    share_libraries(session)
    install(session, "mypy", "deptry")
    session.run("mypy", *map(str, sorted(ROOT.glob("packages/*/src/tk_*"))))
    # Extras are imported by name, so they look unused. boto3 brings botocore and urllib3.
    # transformers is imported only for a model that is already one of its own.
    rules = "--ignore=DEP002", "--per-rule-ignores=DEP003=botocore|urllib3|transformers"
    for name in SIX:
        with session.chdir(ROOT / "packages" / name):
            session.run("deptry", "src", *rules, silent=True)


@nox.session(name="tk-all")
def metapackage(session):
    """Test the public names of all packages, and that importing them changes nothing."""
    install_together(session)
    pytest(session, "packages/tk-all/tests", spread=False)


@nox.session(venv_backend="none", name="left-out")
def left_out(session):
    """Say what a plain `nox` does not run."""
    session.warn(
        "Left out: `launchers` (needs root, Slurm and Open MPI), `hub` (downloads models), "
        "`gpu`, `sweep`, `soak`, `oldest`, `torch211`, `python314`, `demo`, `peers` and `bench`. "
        "Run one with `nox -s NAME`."
    )


@nox.session(default=False)
def demo(session):
    """Train on digits, kill the run, resume it and compare the bits."""
    share_torch(session)
    install(session, *(wheel(session, name) for name in SIX), "scikit-learn")
    install_wheels(session, "tk-all")
    session.run("python", "docs/examples/demo.py", *session.posargs)


@nox.session(default=False)
def launchers(session):
    """Test under a real Slurm and Open MPI, as root. A missing launcher fails."""
    install_together(session)
    pytest(session, "tests/launchers")


@nox.session(default=False)
def hub(session):
    """Test on published weights from the Hugging Face hub."""
    install_together(session)
    pytest(session, "tests/hub")


@nox.session(default=False)
def gpu(session):
    """Test on CUDA. Fewer GPUs than TK_REQUIRE_GPUS (default: 3) fail, and do not skip."""
    session.env["TK_REQUIRE_GPUS"] = os.environ.get("TK_REQUIRE_GPUS", "3")
    session.env["TK_FULL_SWEEP"] = "1"
    install_together(session)
    pytest(session, "tests/gpu", spread=False)


@nox.session(default=False)
def sweep(session):
    """Run every case of the long sweeps, of which other sessions run a sample, and long tests."""
    install_together(session)
    session.env["TK_FULL_SWEEP"] = "1"
    chosen = "-m", "sweep or long", "--timeout=7200"
    for folder in [*PACKAGE_TESTS, "tests/integration"]:
        pytest(session, folder, *chosen, success_codes=[0, NO_TESTS])
    pytest(session, "tests/gpu", *chosen, under=SIMULATOR)


@nox.session(default=False)
def soak(session):
    """Run two examples under random faults. `nox -s soak -- --minutes 30 --seed 0`."""
    install_together(session)
    # In a mount namespace, the disk that it fills needs no root, and cannot outlive it.
    unshare = ["unshare", "--map-root-user", "--mount", f"{session.bin}/python"]
    support = {"PYTHONPATH": str(ROOT / "tests/support")}
    session.run(*unshare, "tests/soak/soak.py", *session.posargs, env=support, external=True)


def test_everything(session, pins, others):
    share_torch(session, *pins)
    install(session, *pins, *others, *requirements("tests/integration", *PACKAGE_TESTS))
    install_wheels(session)
    for package in SEVEN:
        test_package(session, package)
    pytest(session, "tests/integration", "tests/gpu")


@nox.session(default=False)
def oldest(session):
    """Test on the lowest version that any package declares of each dependency."""
    lowest = {need.replace(">=", "==") for need in third_party(*SIX)}
    shared = sorted(pin for pin in lowest if pin.split("==")[0] in SHARED)
    test_everything(session, shared, sorted(lowest))


@nox.session(default=False)
def torch211(session):
    """Test on torch 2.11."""
    test_everything(session, ["torch==2.11.*"], third_party(*SIX))


@nox.session(default=False)
def python314(session):
    """Test on Python 3.14."""
    if sys.version_info[:2] != (3, 14):  # The shared libraries follow nox's own Python.
        session.error("Install nox under Python 3.14, and run that.")
    test_everything(session, [], third_party(*SIX))


@nox.session(default=False)
def bench(session):
    """Measure tk, its peers and the floor. `nox -s bench -- ckpt [PART...]` runs one script."""
    share_torch(session, quick_start=False)
    install(session, *(wheel(session, name) for name in SIX), *requirements("tests/benchmarks"))
    install_wheels(session, "tk-all")
    name, *parts = session.posargs or ["*"]
    scripts = sorted((ROOT / "tests/benchmarks").glob(f"bench_{name}.py"))
    if not scripts:
        session.error(f"There is no tests/benchmarks/bench_{name}.py.")
    for script in scripts:
        session.run("python", str(script), *parts, env={"PYTHONPATH": str(ROOT / "tests/support")})


@nox.session(default=False)
def peers(session):
    """Show what other libraries give after a restart, as docs/comparison.md reports."""
    install_together(session)
    install(session, *requirements("tests/benchmarks"))
    install(session, "--no-deps", *requirements("tests/peers"))
    for script in sorted((ROOT / "tests/peers").glob("compare_*.py")):
        session.run("python", str(script), env={"PYTHONPATH": str(ROOT / "tests/support")})
