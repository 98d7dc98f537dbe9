"""Every documented way to install, into a fresh environment, and used outside the checkout."""

import importlib.metadata
import json
import shutil
import tarfile
import tomllib
import zipfile
from pathlib import Path

import features
import pyarrow.parquet
import pytest
import zstandard
from environments import Environment, run, stock
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

import object_store
from object_store import bucket, minio  # noqa: F401

REPOSITORY = Path(__file__).parents[2]
SIX = ["tk-ckpt", "tk-data", "tk-dist", "tk-log", "tk-optim", "tk-seed"]
SEVEN = ["tk-all", *SIX]
GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
LINES = "\n".join(map(json.dumps, features.ROWS)).encode()

ALONE = {
    "tk-ckpt": features.checkpoint,
    "tk-data": features.loader,
    "tk-dist": features.collectives,
    "tk-log": features.rows,
    "tk-optim": features.optimizer_of_timm,
    "tk-seed": features.seeds,
}
EXTRAS = {
    ("tk-ckpt", "s3"): [features.checkpoint, "{bucket}/checkpoints"],
    ("tk-data", "s3"): [features.shards, "{bucket}/rows.jsonl"],
    ("tk-data", "parquet"): [features.shards, "{data}/rows.parquet"],
    ("tk-data", "zstd"): [features.shards, "{data}/rows.jsonl.zst"],
    ("tk-data", "fsspec"): [features.shards, "local://{data}/rows.jsonl"],
    ("tk-log", "images"): [features.images],
    ("tk-log", "plot"): [features.plot],
    ("tk-log", "tensorboard"): [features.tensorboard],
    ("tk-log", "wandb"): [features.wandb],
}
EVERYTHING = f"tk-all[{','.join(sorted({extra for _, extra in EXTRAS}))}]"


def copy_checkout(folder):
    unneeded = shutil.ignore_patterns("tests", "__pycache__", ".*")
    shutil.copytree(REPOSITORY / "packages", folder / "packages", symlinks=True, ignore=unneeded)
    shutil.copy(REPOSITORY / "pyproject.toml", folder)
    return folder


@pytest.fixture(scope="session")
def new_environment(tmp_path_factory):
    libraries = stock(tmp_path_factory.mktemp("pip") / "stock")
    return lambda: Environment(tmp_path_factory.mktemp("environment"), libraries)


@pytest.fixture(scope="session")
def wheels(tmp_path_factory):
    """The wheels of a release, whose checkout is gone."""
    dist, checkout = tmp_path_factory.mktemp("dist"), copy_checkout(tmp_path_factory.mktemp("src"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TK_PINS", "1")
        for name in SEVEN:
            builder = WheelBuilder(str(checkout / "packages" / name))
            list(builder.build(directory=str(dist), versions=["standard"]))
    shutil.rmtree(checkout)
    return dist


@pytest.fixture(scope="session")
def released(new_environment, wheels):
    """The environment in which pip has installed those wheels, with every extra."""
    environment = new_environment()
    assert environment.install("--find-links", wheels, EVERYTHING) == SEVEN
    return environment


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(features.ROWS), folder / "rows.parquet")
    (folder / "rows.jsonl.zst").write_bytes(zstandard.compress(LINES))
    (folder / "rows.jsonl").write_bytes(LINES)
    return folder


def sources(environment):
    files = [
        *environment.site.glob("tk_*/**/*.py"),
        *environment.site.glob("tk_*/entry_points.txt"),
    ]
    return {path.relative_to(environment.site): path.read_bytes() for path in files}


def edit_common(checkout):
    with (checkout / "packages/_common/__init__.py").open("a") as file:
        file.write("EDITED = True\n")


def edited(environment):
    """Return the packages whose copy of `_common` has that edit."""
    files = environment.site.glob("tk_*/_common/__init__.py")
    return sorted(p.parts[-3].replace("_", "-") for p in files if "EDITED" in p.read_text())


def test_each_wheel_carries_its_own_copy_of_common(released):
    common = {path.name: path.read_bytes() for path in REPOSITORY.glob("packages/_common/*.py")}
    for name in SIX:
        copies = released.site.glob(f"{name.replace('-', '_')}/_common/*.py")
        assert {path.name: path.read_bytes() for path in copies} == common != {}
    assert not list(released.site.glob("_common*"))


def test_path_brings_all_seven_and_a_reinstall_shows_an_edit(new_environment, released, tmp_path):
    environment, checkout = new_environment(), copy_checkout(tmp_path)
    assert environment.install(checkout) == sorted([*SEVEN, "tk-repo"])
    assert sources(environment) == sources(released)
    (checkout / "packages/tk-log/src/tk_log/_edit.py").touch()
    edit_common(checkout)
    environment.install(checkout)
    assert ((environment.site / "tk_log/_edit.py").exists(), edited(environment)) == (True, SIX)


def test_uv_builds_each_package_again_after_an_edit_to_common(new_environment, tmp_path):
    environment, checkout = new_environment(), copy_checkout(tmp_path)
    wanted = [f"{name} @ {(checkout / 'packages' / name).as_uri()}" for name in SIX]
    assert (environment.install_with_uv(*wanted), edited(environment)) == (SIX, [])
    edit_common(checkout)
    environment.install_with_uv(*wanted)
    assert edited(environment) == SIX


def test_sdists_hold_real_files_and_give_what_wheels_do(new_environment, released, tmp_path):
    checkout, dist = copy_checkout(tmp_path / "checkout"), tmp_path / "dist"
    for name in SIX:
        [built] = SdistBuilder(str(checkout / "packages" / name)).build(directory=str(dist))
        with tarfile.open(built) as archive:
            assert all(member.isfile() for member in archive)
    shutil.rmtree(checkout)
    environment = new_environment()
    assert environment.install("--no-deps", *dist.iterdir()) == SIX
    six = {path: data for path, data in sources(released).items() if "tk_all" not in path.parts[0]}
    assert sources(environment) == six


@pytest.mark.parametrize("name", SIX)
def test_a_package_is_editable_with_no_sibling_in_sight(new_environment, released, name):
    environment = new_environment()
    checkout = copy_checkout(environment.folder / "checkout")
    for sibling in set(SEVEN) - {name}:
        shutil.rmtree(checkout / "packages" / sibling)
    assert environment.install("--no-deps", "-e", checkout / "packages" / name) == [name]
    [project] = importlib.metadata.distributions(name=name, path=[str(environment.site)])
    environment.borrow(released, *(each for each in project.requires if "extra ==" not in each))
    edit_common(checkout)
    assert environment.call(features.use, name, ALONE[name]) is None
    assert environment.call(features.use, name, features.edit_of_common) is None


def test_wheels_hold_no_path_and_tk_all_has_every_extra(wheels):
    extras = {}
    for wheel in wheels.iterdir():
        module, version = wheel.name.split("-")[:2]
        with zipfile.ZipFile(wheel) as archive:
            assert f"{module}/py.typed" in archive.namelist()
            assert b"file:" not in archive.read(f"{module}-{version}.dist-info/METADATA")
        [distribution] = importlib.metadata.distributions(path=[str(wheel)])
        extras[module] = {wanted for wanted in distribution.requires if "extra ==" in wanted}
    assert extras.pop("tk_all") == set().union(*extras.values()) > {"boto3>=1.36; extra == 's3'"}


def test_tk_all_brings_what_the_six_do_with_their_extras(new_environment, released):
    one_by_one = [*SIX, *(f"{name}[{extra}]" for name, extra in EXTRAS)]
    assert released.libraries == new_environment().borrow(released, *one_by_one).libraries


def test_wheels_train_in_a_new_interpreter_with_no_extra(new_environment, released):
    environment = new_environment().borrow(released, "tk-all", "scikit-learn")
    assert not environment.libraries & {"boto3", "pyarrow", "matplotlib", "tensorboard", "wandb"}
    shutil.copy(REPOSITORY / "docs/examples/digits.py", environment.folder)
    run(environment.python, "digits.py", "--epochs", 1, "--out", "run", cwd=environment.folder)
    assert "15" in environment.call(features.command, "bin/tk-ckpt", "ls", "run/checkpoints")
    assert "accuracy" in environment.call(features.command, "bin/tk-log", "show", "run")


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_git_url_gives_what_wheels_do_also_from_the_cache(new_environment, released, tmp_path):
    checkout = copy_checkout(tmp_path)
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*GIT, *command, cwd=checkout)
    commit = run("git", "rev-parse", "HEAD", cwd=checkout).strip()
    url = f"git+file://localhost{checkout}@{commit}#subdirectory=packages"
    first, second, alone = new_environment(), new_environment(), new_environment()
    assert first.install(f"tk-all @ {url}/tk-all") == SEVEN
    assert second.install(f"{EVERYTHING} @ {url}/tk-all") == SEVEN
    assert sources(first) == sources(second) == sources(released) != {}
    assert first.libraries == new_environment().borrow(released, "tk-all").libraries
    assert second.libraries == released.libraries
    assert alone.install(f"tk-log[images] @ {url}/tk-log") == ["tk-log"]
    assert alone.libraries == new_environment().borrow(released, "tk-log[images]").libraries


@pytest.mark.parametrize("name", SIX)
def test_package_brings_no_other_and_works_alone(new_environment, released, name):
    environment = new_environment().borrow(released, name)
    assert environment.packages == [name]
    assert environment.call(features.use, name, ALONE[name]) is None


def test_every_extra_is_tested():
    declared = set()
    for name in SIX:
        project = tomllib.loads((REPOSITORY / "packages" / name / "pyproject.toml").read_text())
        declared |= {(name, extra) for extra in project["project"].get("optional-dependencies", {})}
    assert declared == set(EXTRAS)


@pytest.mark.parametrize(("name", "extra"), EXTRAS)
def test_a_feature_names_its_extra_and_works_with_it(
    new_environment, released, data, name, extra, request, monkeypatch
):
    places = {"data": data}
    if extra == "s3":
        places["bucket"] = f"s3://{request.getfixturevalue('bucket')}"
        object_store.client().put_object(Bucket=places["bucket"][5:], Key="rows.jsonl", Body=LINES)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    feature, *args = EXTRAS[name, extra]
    use = features.use, name, feature, *(arg.format(**places) for arg in args)

    # Today's torch depends on fsspec.
    error = new_environment().borrow(released, name, without=["fsspec"]).call(*use)
    assert f"{name}'s extra `{extra}`" in error
    assert new_environment().borrow(released, f"{name}[{extra}]").call(*use) is None
