"""Log lines reach the console and the file once. Each case has an interpreter of its own."""

import logging
import os
import sys
import textwrap
import warnings

import pytest
import torch.distributed as dist
from log_support import python

from ranks import run_ranks
from tk_log import Run, create_logger, get_logger

SET_UPS = {
    "bare": "",
    "root handler": "logging.basicConfig()",
    "root handler at INFO": "logging.basicConfig(level='INFO', stream=sys.stdout)",
    "root handler for errors": "logging.basicConfig(); logging.root.handlers[0].setLevel('ERROR')",
    "own handler": "logging.getLogger('model').addHandler(logging.StreamHandler())",
}
STARTS = {
    "create_logger": "create_logger('run/train.log'); create_logger('run/train.log')",
    "Run": "Run('run')",
    "both": "create_logger('run/train.log'); Run('run'); get_logger()",
}


def script(folder, *parts, **options):
    header = "import logging, sys\nfrom tk_log import *\n"
    result = python(folder, header + "\n".join(map(textwrap.dedent, parts)), **options)
    return result.stdout + result.stderr


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("set_up", SET_UPS)
def test_lines_come_once_and_libraries_only_warn(tmp_path, set_up, start):
    lines = """
        get_logger().info("hello")
        logging.getLogger("tk.ckpt").info("sibling")
        logging.getLogger("model").info("mine")
        logging.info("rooted")
        logging.getLogger("tqdm.cli").warning("alarm")
        logging.getLogger("tqdm.cli").info("chatter")
        get_logger().debug("detail")
    """
    console = script(tmp_path, SET_UPS[set_up], STARTS[start], lines)
    file = (tmp_path / "run/train.log").read_text()
    for word in ("hello", "sibling", "mine", "rooted", "alarm"):
        assert (console.count(word), file.count(word)) == (1, 1), word
    assert "detail" not in console + file
    assert "chatter" not in file
    assert ("chatter" in console) == (set_up in ("root handler", "root handler at INFO"))


def test_a_handler_added_later_doubles_no_line(tmp_path):
    late = "create_logger(); logging.root.addHandler(logging.StreamHandler())"
    assert script(tmp_path, late, "get_logger().info('hello')").count("hello") == 1


def test_get_logger_alone_prints(tmp_path):
    assert script(tmp_path, "get_logger(); get_logger().info('hello')").count("hello") == 1


def test_a_library_with_a_level_of_its_own_is_heard(tmp_path):
    create_logger(tmp_path / "a.log")
    library = logging.getLogger("tqdm.wanted")
    library.setLevel("INFO")
    library.info("wanted")
    assert "wanted" in (tmp_path / "a.log").read_text()


def test_a_quiet_console_leaves_the_run_its_full_log(tmp_path):
    source = "create_logger(level='WARNING'); Run('run').logger.info('hello')"
    assert script(tmp_path, source) == ""
    assert "hello" in (tmp_path / "run/train.log").read_text()


def test_a_second_call_replaces_the_file_and_the_level(tmp_path):
    create_logger(tmp_path / "a.log").debug("first")
    create_logger(tmp_path / "b.log", logging.DEBUG).debug("second")
    assert (tmp_path / "a.log").read_text() == ""
    assert (tmp_path / "b.log").read_text().endswith("DEBUG tk: second\n")


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ("RANK=2 WORLD_SIZE=3 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", "a.rank2.log"),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3", "a.rank1.log"),
        ("SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=3", "a.rank2.log"),
        ("SLURM_PROCID=0 SLURM_NTASKS=3", "a.log"),
    ],
)
def test_the_launcher_gives_the_rank_before_the_group_exists(tmp_path, variables, name):
    environment = os.environ | dict(pair.split("=") for pair in variables.split())
    source = "create_logger('a.log').info('hello'); get_logger().warning('alarm')"
    console = script(tmp_path, source, env=environment)
    assert [path.name for path in tmp_path.glob("*.log")] == [name]
    assert "hello" in (tmp_path / name).read_text()
    assert ("hello" in console, "alarm" in console) == (name == "a.log", True)


def _log_around_a_group(folder):
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    logger = create_logger(folder / "a.log")
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=3)
    logger.info("during %d", rank)
    dist.barrier()
    dist.destroy_process_group()
    logger.info("after %d", rank)


def test_a_group_that_starts_later_gives_the_rank(tmp_path):
    run_ranks(_log_around_a_group, 3, tmp_path)
    for rank, name in enumerate(["a.log", "a.rank1.log", "a.rank2.log"]):
        lines = (tmp_path / name).read_text().splitlines()
        assert [line.split(": ")[1] for line in lines] == [f"during {rank}", f"after {rank}"]


def test_leaving_a_run_undoes_what_it_installed(tmp_path):
    def installed():
        root = logging.getLogger()
        return root.level, [(each, list(each.filters)) for each in root.handlers], sys.excepthook

    before = installed()
    with Run(tmp_path) as run:
        assert run.logger is get_logger()
        assert installed() != before
    assert installed() == before
    run.logger.warning("afterwards")
    assert "afterwards" not in (tmp_path / "train.log").read_text()


def test_a_run_leaves_other_handlers_and_pythons_warnings_alone(tmp_path):
    def others():
        return [(dict(vars(each)), list(each.filters)) for each in handlers], warnings.showwarning

    handlers = list(logging.root.handlers)
    before = others()
    with Run(tmp_path):
        assert handlers
        assert others() == before


def test_create_logger_outlives_a_run(tmp_path):
    logger = create_logger(tmp_path / "a.log")
    Run(tmp_path).close()
    logger.info("afterwards")
    assert "afterwards" in (tmp_path / "a.log").read_text()


@pytest.mark.parametrize("set_up", ["bare", "root handler"])
@pytest.mark.parametrize("source", ["with Run('run'): 1 / 0", "run = Run('run'); 1 / 0"])
def test_an_uncaught_exception_is_in_the_log_and_once_on_the_console(tmp_path, set_up, source):
    console = script(tmp_path, SET_UPS[set_up], source)
    for text in (console, (tmp_path / "run/train.log").read_text()):
        assert text.count("Traceback") == text.count("ZeroDivisionError") == 1


def test_lines_of_a_signal_handler_a_thread_and_warnings_reach_console_and_file(tmp_path):
    source = """
        import io, os, signal, threading, warnings
        class Interrupted(io.FileIO):  # The signal comes in the middle of a write to stderr.
            def write(self, data):
                if b"first" in bytes(data):
                    os.kill(os.getpid(), signal.SIGUSR1)
                return super().write(data)
        sys.stderr = io.TextIOWrapper(io.BufferedWriter(Interrupted(2, "w")))
        ckpt = logging.getLogger("tk.ckpt")
        signal.signal(signal.SIGUSR1, lambda *_: ckpt.warning("caught"))
        logging.captureWarnings(True)
        with Run("run") as run:
            ckpt.warning("first")
            thread = threading.Thread(target=ckpt.warning, args=["stuck"])
            thread.start(), thread.join()
            warnings.warn("care" + "ful")
    """
    console = script(tmp_path, source, env=os.environ | {"RANK": "2", "WORLD_SIZE": "3"})
    file = (tmp_path / "run/train.rank2.log").read_text()
    for word in ("first", "caught", "stuck", "careful"):
        assert (console.count(word), file.count(word)) == (1, 1), word
    assert "[rank 2]" in console
    assert "Traceback" not in console


def test_a_preemption_is_not_a_crash(tmp_path):
    with pytest.raises(SystemExit), Run(tmp_path):
        raise SystemExit(143)
    log = (tmp_path / "train.log").read_text()
    assert "INFO tk.log: Stopped by SystemExit(143)" in log
    assert "Traceback" not in log


def test_importing_changes_nothing_and_loads_nothing_heavy(tmp_path):
    source = """
        import tk_log._cli
        heavy = {"torch", "numpy", "matplotlib", "tensorboard", "wandb"} & set(sys.modules)
        root = logging.root
        print(heavy, root.handlers, root.level, sys.excepthook is sys.__excepthook__)
    """
    assert script(tmp_path, source) == "set() [] 30 True\n"
