"""Every example in the docs runs: `python` blocks, and the `$ ` lines of `console` blocks."""

import contextlib
import re
import runpy
import shlex

import pytest

from tests.support import FIXTURES, ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.M | re.S)


def check_printed(expected, printed):
    """The lines that a page shows must appear in order. `...` stands for any text."""
    pattern = ".*".join(
        r"\s+".join(map(re.escape, piece.split()))
        for line in expected
        for piece in line.split("...")
    )
    assert re.search(pattern, printed, re.S), f"expected:\n{expected}\nprinted:\n{printed}"


@pytest.mark.filterwarnings("ignore::uqff.errors.UqffWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_examples_run(page, cli, tmp_path):
    (tmp_path / "fixtures").symlink_to(FIXTURES)
    names = {}
    with contextlib.chdir(tmp_path):
        for language, text in BLOCK.findall(page.read_text()):
            if language == "python":
                exec(compile(text, str(page), "exec"), names)
                continue
            for example in re.split(r"^\$ ", text, flags=re.M)[1:]:
                command, *shown = example.splitlines()
                program, *arguments = shlex.split(command, comments=True)
                status, out, err = cli(*arguments)
                assert (program, status) == ("uqff", int("# exit status 1" in command)), (
                    f"{command}\n{err}"
                )
                check_printed(shown, err + out)


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted((ROOT / "spec").glob("*.md"))], ids=lambda page: page.name
)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readmes_first_command_can_run_twice(cli, tmp_path):
    line = next(
        line for line in (ROOT / "README.md").read_text().splitlines() if ".venv/bin/uqff" in line
    )
    commands = [shlex.split(part)[1:] for part in line.split("&&") if "bin/uqff" in part]
    (tmp_path / "fixtures").symlink_to(FIXTURES)
    with contextlib.chdir(tmp_path):
        assert [cli(*arguments).status for arguments in commands * 2] == [0] * 4


def test_the_table_of_limits_is_fresh():
    text = (ROOT / "docs/limits.md").read_text()
    assert runpy.run_path(str(ROOT / "spec/tables.py"))["refreshed"](text) == text, (
        "run python spec/tables.py"
    )
