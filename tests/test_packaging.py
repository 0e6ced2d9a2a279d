"""What pip installs with the package, on each kind of machine."""

import tomllib

import pytest
from packaging.requirements import Requirement
from reference import TESTS

pytestmark = pytest.mark.tensorflow
PROJECT = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]


def required(extra=None, **machine):
    texts = PROJECT["dependencies"] + PROJECT["optional-dependencies"].get(extra, [])
    wanted = (r for r in map(Requirement, texts) if not r.marker or r.marker.evaluate(machine))
    return {requirement.name: requirement.specifier for requirement in wanted}


@pytest.mark.parametrize(
    ("system", "processor", "python", "has_wheels"),
    [
        ("linux", "x86_64", "3.14", True),
        ("linux", "aarch64", "3.11", True),
        ("darwin", "arm64", "3.13", True),
        ("win32", "AMD64", "3.12", True),
        ("linux", "x86_64", "3.15", False),
        ("darwin", "x86_64", "3.12", False),
        ("win32", "ARM64", "3.12", False),
    ],
)
@pytest.mark.each_value
def test_tensorflow_comes_where_it_has_wheels(system, processor, python, has_wheels):
    found = required(sys_platform=system, platform_machine=processor, python_version=python)
    assert ("tensorflow" in found) == has_wheels
    assert ("numpy" in found and "2.6.0" not in found["numpy"]) == has_wheels


def test_the_other_backends_bring_what_keras_needs():
    assert "scipy" in required("jax") and "2.4.1" not in required("torch")["torch"]
    assert "torch" not in required("test")
