"""Every example in the docs runs: `python` blocks, and the `$ ` lines of `console` blocks."""

import contextlib
import io
import os
import re
import runpy
import shlex
import shutil
import sys

import pytest

from tests.interop import llama_cpp, support_table
from tests.peers import need
from tests.support import FIXTURES, ROOT

README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES_THAT_RUN_MODELS = ("calibrating.md", "choosing-a-size.md")
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.M | re.S)
# This section needs the network and both runtimes, so only a test against peers runs it.
HUB_SECTION = re.compile(r"^## From the Hub to a running model\n.*?(?=^## )", re.M | re.S)


def provide_fixtures(folder, text):
    if sys.platform == "win32":  # Few users may make a symbolic link there.
        unused = [] if "fixtures/conformance/" in text else ["conformance"]
        shutil.copytree(FIXTURES, folder / "fixtures", ignore=shutil.ignore_patterns(*unused))
    else:
        (folder / "fixtures").symlink_to(FIXTURES)


def check_printed(expected, printed):
    """The lines that a page shows must appear in order. `...` stands for any text."""
    pattern = ".*".join(
        r"\s+".join(map(re.escape, piece.split()))
        for line in expected
        for piece in line.split("...")
        if piece.strip()  # several wildcards in a row would take the search very long
    )
    assert re.search(pattern, printed, re.S), f"expected:\n{expected}\nprinted:\n{printed}"


def run_examples(text, page, cli):
    """Run the examples in the text of a page, and return what its Python printed."""
    names, printed = {}, io.StringIO()
    for language, block in BLOCK.findall(text):
        if language == "python":
            with contextlib.redirect_stdout(printed):
                exec(compile(block, str(page), "exec"), names)
            continue
        for example in re.split(r"^\$ ", block, flags=re.M)[1:]:
            command, *shown = example.splitlines()
            program, *arguments = shlex.split(command, comments=True)
            if program.startswith("llama-"):
                check_printed(shown, llama_cpp.run(program, *arguments))
                continue
            status, out, err = cli(*arguments)
            assert (program, status) == ("uqff", int("# exit status 1" in command)), (
                f"{command}\n{err}"
            )
            check_printed(shown, (err + out).replace(os.sep, "/"))
    return printed.getvalue()


@pytest.mark.filterwarnings("ignore::uqff.errors.UqffWarning")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.peer] if page.name in PAGES_THAT_RUN_MODELS else [])
        for page in PAGES
        if BLOCK.search(page.read_text("utf-8"))
    ],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, cli, tmp_path):
    if page.name in PAGES_THAT_RUN_MODELS:
        need("torch")
        need("transformers")
    provide_fixtures(tmp_path, page.read_text("utf-8"))
    with contextlib.chdir(tmp_path):
        run_examples(HUB_SECTION.sub("", page.read_text("utf-8")), page, cli)


@pytest.mark.peer
def test_the_readme_takes_a_real_model_from_the_hub_to_both_runtimes(cli, tmp_path):
    need("huggingface_hub")
    need("mistralrs")
    (section,) = HUB_SECTION.findall(README.read_text("utf-8"))
    assert "$ llama-completion" in section
    with contextlib.chdir(tmp_path):
        assert "The capital of France is Paris" in run_examples(section, README, cli)


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted((ROOT / "spec").glob("*.md"))], ids=lambda page: page.name
)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readmes_first_command_can_run_twice(cli, tmp_path):
    line = next(line for line in README.read_text("utf-8").splitlines() if ".venv/bin/uqff" in line)
    commands = [shlex.split(part)[1:] for part in line.split("&&") if "bin/uqff" in part]
    provide_fixtures(tmp_path, "")
    with contextlib.chdir(tmp_path):
        assert [cli(*arguments).status for arguments in commands * 2] == [0] * 4


def test_the_table_of_limits_is_fresh():
    text = (ROOT / "docs/limits.md").read_text("utf-8")
    assert runpy.run_path(str(ROOT / "spec/tables.py"))["refresh_page"](text) == text, (
        "run python spec/tables.py"
    )


def test_the_table_of_architectures_is_fresh_and_every_loader_is_run():
    table = support_table.make_table()
    assert table in support_table.PAGE.read_text("utf-8"), (
        "run python -m tests.interop.support_table"
    )
    assert "not run" not in [row.split(" | ")[2] for row in table.splitlines()]
