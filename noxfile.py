"""Every check of the project. `nox` runs those that need no root, model hub or GPU."""

import fcntl
import os
import sys
import tomllib
from pathlib import Path

import nox

ROOT = Path(__file__).parent
SIX = ["tk-seed", "tk-dist", "tk-ckpt", "tk-optim", "tk-log", "tk-data"]
SHARED = ["torch", "torchvision", "numpy", "hatchling"]
SHARED += ["pytest", "pytest-timeout", "pytest-xdist", "hypothesis"]
PIP_INSTALL = ["-m", "pip", "install", "--quiet", "--no-compile"]

nox.needs_version = ">=2024.4.15"
nox.options.reuse_venv = "never"  # pip would keep an older wheel of the same version.


def project(package):
    text = (ROOT / "packages" / package / "pyproject.toml").read_text("utf-8")
    return tomllib.loads(text)["project"]


def extras(package):
    return project(package).get("optional-dependencies", {})


def third_party(package):
    optional = [requirement for group in extras(package).values() for requirement in group]
    return project(package)["dependencies"] + optional


def requirements(*folders):
    files = [ROOT / folder / "requirements.txt" for folder in folders]
    return [f"--requirement={file}" for file in files if file.exists()]


def site_packages(session, python):
    code = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return Path(session.run(python, "-c", code, silent=True, external=True, log=False).strip())


def install(session, *arguments):
    session.run("python", *PIP_INSTALL, *map(str, arguments), silent=True)


def share_torch(session, *pins):
    """Let the session see one copy of torch, which takes 5 GB, and of the test tools."""
    # pip compiles nothing, so Python must cache what the tests import, or each start takes 10 s.
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    name = "-".join(["shared", f"py3{sys.version_info.minor}", *pins]).replace("=", "")
    home = Path(session.virtualenv.location).parent / name.replace(".*", "")
    python, stamp, wanted = str(home / "bin/python"), home / "installed", [*SHARED, *pins]
    with (home.parent / "shared.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another nox may be installing it.
        if not stamp.exists() or stamp.read_text().split() != wanted:
            session.run(sys.executable, "-m", "venv", str(home), external=True)
            session.run(python, *PIP_INSTALL, *wanted, external=True, silent=True)
            stamp.write_text("\n".join(wanted))
    link = site_packages(session, "python") / "shared.pth"
    link.write_text(f"{site_packages(session, python)}\n")


def build_wheel(session, package):
    folder = Path(session.create_tmp()).resolve() / package
    with session.chdir(ROOT / "packages" / package):
        build = ["python", "-m", "hatchling", "build", "-t", "wheel", "-d", str(folder)]
        session.run(*build, env={"TK_PINS": "1"}, silent=True, log=False)
    return next(folder.glob("*.whl"))


def install_all(session, *others, pins=()):
    share_torch(session, *pins)
    install(session, *(build_wheel(session, package) for package in SIX), *others, *pins)
    # Its pins must never reach an index.
    install(session, "--no-index", build_wheel(session, "tk-all"))


def pytest(session, *arguments, parallel=True):
    workers = ["--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"] if parallel else []
    command = ["python", "-m", "pytest", "-q", *workers, *arguments, *session.posargs]
    session.run(*command, env={"OMP_NUM_THREADS": "1"})


def test_package(session, package):
    doctests = ["--doctest-modules", "--pyargs", package.replace("-", "_")]
    pytest(session, f"packages/{package}/tests", *doctests)


@nox.session
def lint(session):
    """Run ruff on all code."""
    install(session, "ruff")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session):
    """Run mypy on the source."""
    share_torch(session)
    install(session, "mypy", *(requirement for name in SIX for requirement in third_party(name)))
    session.run("mypy", *map(str, sorted(ROOT.glob("packages/*/src/tk_*"))))


def add_package_session(package):
    def test(session):
        share_torch(session)
        wheel = str(build_wheel(session, package))
        if extras(package):
            wheel += f"[{','.join(extras(package))}]"
        install(session, wheel, "psutil", *requirements(f"packages/{package}/tests"))
        test_package(session, package)

    test.__doc__ = f"Test {package} from its own wheel, with its siblings absent."
    nox.session(test, name=package)


for name in SIX:
    add_package_session(name)


@nox.session(name="tk-all")
def metapackage(session):
    """Test the public names of all packages, and that importing them changes nothing."""
    install_all(session)
    pytest(session, "packages/tk-all/tests", parallel=False)


@nox.session
def integration(session):
    """Test the packages together: examples, drills, the manual's code, GPU tests on gloo."""
    install_all(session, *requirements("tests/integration"))
    pytest(session, "tests/integration", "tests/gpu")


@nox.session(name="install")
def installation(session):
    """Install by path, from wheels and from a git URL, and run outside the checkout."""
    share_torch(session)
    needed = [requirement for name in SIX for requirement in project(name)["dependencies"]]
    install(session, *needed, *requirements("tests/install"))
    pytest(session, "tests/install")


@nox.session
def docs(session):
    """Build the manual into site/. A broken link is an error."""
    install(session, *requirements("docs"))
    session.run("mkdocs", "build", "--strict")


@nox.session(venv_backend="none", name="left-out")
def left_out(session):
    """Say what a plain `nox` does not run."""
    session.warn(
        "Left out: `launchers` (needs root, Slurm and Open MPI), `hub` (downloads models), "
        "`gpu`, `oldest`, `torch211`, `demo` and `bench`. Run one with `nox -s NAME`."
    )


@nox.session(default=False)
def demo(session):
    """Train on digits, kill the run, resume it and compare the bits."""
    install_all(session, "scikit-learn")
    session.run("python", "docs/examples/demo.py", *session.posargs)


@nox.session(default=False)
def launchers(session):
    """Test under a real Slurm and Open MPI, as root. A missing launcher fails."""
    install_all(session, *requirements("tests/launchers"))
    pytest(session, "tests/launchers")


@nox.session(default=False)
def hub(session):
    """Test on published weights from the Hugging Face hub."""
    install_all(session, *requirements("tests/hub"))
    pytest(session, "tests/hub")


@nox.session(default=False)
def gpu(session):
    """Test on CUDA. Fewer GPUs than TK_REQUIRE_GPUS (default: 3) fail, and do not skip."""
    session.env["TK_REQUIRE_GPUS"] = os.environ.get("TK_REQUIRE_GPUS", "3")
    install_all(session, *requirements("tests/integration"))
    pytest(session, "tests/gpu", parallel=False)


def test_everything(session, pins, others):
    folders = ["tests/integration", *(f"packages/{name}/tests" for name in SIX)]
    install_all(session, *others, *requirements(*folders), pins=pins)
    for package in [*SIX, "tk-all"]:
        test_package(session, package)
    pytest(session, "tests/integration", "tests/gpu")


@nox.session(default=False)
def oldest(session):
    """Test on the lowest version that any package declares of each dependency."""
    lowest = {need.replace(">=", "==") for name in SIX for need in third_party(name)}
    shared = sorted(pin for pin in lowest if pin.split("==")[0] in SHARED)
    test_everything(session, shared, sorted(lowest))


@nox.session(default=False)
def torch211(session):
    """Test on torch 2.11."""
    others = [requirement for name in SIX for requirement in third_party(name)]
    test_everything(session, ["torch==2.11.*"], others)


@nox.session(default=False)
def bench(session):
    """Measure tk, its peers and the floor. `nox -s bench -- ckpt [PART...]` runs one script."""
    install_all(session, *requirements("tests/benchmarks"))
    name, *parts = session.posargs or ["*"]
    scripts = sorted((ROOT / "tests/benchmarks").glob(f"bench_{name}.py"))
    if not scripts:
        session.error(f"There is no tests/benchmarks/bench_{name}.py.")
    for script in scripts:
        session.run("python", str(script), *parts, env={"PYTHONPATH": str(ROOT / "tests/support")})
