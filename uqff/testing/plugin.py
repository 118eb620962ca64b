"""The pytest plugin, which pytest loads in every project of an environment that has this package.

So it must cost those nothing: the rest of the library, and with it numpy, is imported only when a
test asks for one of these fixtures.
"""

import copy
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from uqff.testing.suite_cases import ConformanceCase

_MARKER = "uqff_cases"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"{_MARKER}(*patterns): the conformance cases that uqff_case goes through"
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Run a test that uses `uqff_case` once for each case that its marker selects."""
    if "uqff_case" not in metafunc.fixturenames:
        return
    from uqff.testing.suite_cases import cases

    marker = metafunc.definition.get_closest_marker(_MARKER)
    selected = cases(*(marker.args if marker else ()))
    metafunc.parametrize("uqff_case", selected, ids=lambda case: case.name, indirect=True)


@pytest.fixture
def uqff_case(request: pytest.FixtureRequest) -> "ConformanceCase":
    """Each conformance case in turn. `@pytest.mark.uqff_cases("gguf/*")` selects some."""
    case: ConformanceCase = request.param
    return case


@pytest.fixture
def uqff_case_folder(uqff_case: "ConformanceCase", tmp_path: Path) -> Path:
    """A new folder that holds the files of `uqff_case`."""
    return uqff_case.write(tmp_path / "case")


@pytest.fixture(scope="session")
def uqff_model(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Path]:
    """A function that takes the arguments of `uqff.make_model` after `output`, and gives a folder.

    Each model is made once in a session, and tests share its folder. So copy it to change it.
    """
    from uqff.testing.model import make_model

    made: list[tuple[dict[str, Any], Path]] = []  # not a dict, since a config cannot be hashed

    def get_model(*arguments: Any, **keywords: Any) -> Path:
        call = inspect.signature(make_model).bind(None, *arguments, **keywords)
        call.apply_defaults()
        for earlier_arguments, folder in made:
            if earlier_arguments == call.arguments:
                return folder
        folder = tmp_path_factory.mktemp("uqff-model")
        make_model(folder, *arguments, **keywords)
        made.append((_copy_arguments(call.arguments), folder))
        return folder

    return get_model


def _copy_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Copy the configs among them, which the caller may go on to change."""
    return {
        name: copy.deepcopy(value) if isinstance(value, dict) else value
        for name, value in arguments.items()
    }
