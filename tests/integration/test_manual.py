"""The code in the manual and the READMEs runs, with no warning, in an empty folder."""

import re
from pathlib import Path

import pytest
import torch
from pages import PAGES, RECIPES, run_page, snippets

from ranks import run_alone
from scripts import REPOSITORY


def run(page, folder):
    run_page(page, folder)


def name(page):
    return str(page.relative_to(REPOSITORY))


@pytest.mark.parametrize("page", [p for p in PAGES if snippets(p) and p != RECIPES], ids=name)
def test_code_on_the_page_runs(page, tmp_path):
    if page.name == "optimizers.md" and not hasattr(torch.optim, "Muon"):
        pytest.skip("needs torch 2.9")
    if page.name == "meshes.md" and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("no FSDP2 on the CPU")
    run_alone(run, page, tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if page.name == "README.md"], ids=name)
def test_links_of_readmes_lead_somewhere(page):
    """mkdocs checks the links of the manual, but does not see these pages."""
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / Path(target)).exists()] == []


def test_no_page_asks_an_index_for_a_tk_name():
    by_name = re.compile(
        r"(pip install|uv add)(?![^`\n]*--no-index)[^`\n]*\s[\"']?tk-\w+(?!\w|\S* @)"
    )
    assert by_name.search("pip install -U tk-log[plot]")
    assert [name(page) for page in PAGES if by_name.search(page.read_text("utf-8"))] == []


def test_ci_runs_the_test_command_of_the_readme():
    [command] = re.findall(r"^python3 -m venv .*/nox\b(?= *#|$)", PAGES[0].read_text("utf-8"), re.M)
    assert f"\n{command} || status=1\n" in (REPOSITORY / ".ci/run").read_text("utf-8")
