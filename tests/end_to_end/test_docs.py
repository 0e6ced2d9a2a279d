"""Runs the manual's code, and follows its links."""

import inspect
import re

import pytest
from reference import BACKEND, TESTS, run_python

import keras_accum

PAGES = [TESTS.parent / "README.md", *sorted((TESTS.parent / "docs").glob("*.md"))]
INTERNALS = TESTS.parent / "docs" / "internals.md"

# In a process of its own, because the pages make strategies and set global policies.
RUNNER = r"""
import contextlib, io, os, pathlib, re, sys
import keras, numpy as np
import keras_accum

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

def make_model():
    body = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
    return keras.Sequential([keras.Input((3,)), *body])

x, y = (np.random.default_rng(0).random((48, n), "float32") for n in (3, 1))
given = dict(globals())
for page in sys.argv[1:]:
    keras.config.set_dtype_policy("float32")
    names = {**given, "model": make_model()}
    pattern = "```" + os.environ.get("FENCE", "python") + r"\n(.*?)```(?:\n\n```output\n(.*?)```)?"
    for block, shown in re.findall(pattern, pathlib.Path(page).read_text(), re.S):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(block, page, "exec"), names)
        assert not shown or printed.getvalue() == shown, printed.getvalue()
        print("Ran a block.")
"""


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    "pages", [[PAGES[0], INTERNALS], pytest.param(PAGES[1:], marks=pytest.mark.slow)]
)
def test_code_blocks_run_and_print_what_the_page_shows(pages, tmp_path):
    blocks = sum(page.read_text().count("```python\n") for page in pages)
    assert run_python("-c", RUNNER, *pages, cwd=tmp_path).count("Ran a block.") == blocks > 0


@pytest.mark.skipif(BACKEND == "tensorflow", reason="Its blocks are the unmarked ones.")
def test_code_blocks_for_this_backend(tmp_path):
    page, fence = TESTS.parent / "docs" / "backends.md", f"python {BACKEND}"
    ran = run_python("-c", RUNNER, page, cwd=tmp_path, FENCE=fence, GLOO_SOCKET_IFNAME="lo").count(
        "Ran a block."
    )
    assert ran == page.read_text().count(f"```{fence}\n") > 0


@pytest.mark.tensorflow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.each_value
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_api_page_names_everything():
    text = (TESTS.parent / "docs" / "api.md").read_text()
    options = [
        name
        for function in (keras_accum.AccumulationMixin.compile, keras_accum.AccumulatingOptimizer)
        for name in inspect.signature(function).parameters
    ]
    names = {*keras_accum.__all__, *keras_accum.callbacks.__all__, *options} - {"callbacks"}
    # A name has an entry if it begins a cell of code in a table's first column, or a heading.
    cells = " ".join(re.findall(r"^\| (`.*?) \|", text, re.M))
    entries = {*re.findall(r"`(?:callbacks\.)?(\w+)", cells), *re.findall(r"^## (\w+)", text, re.M)}
    assert names - entries == {"self", "args", "kwargs"}


def test_the_changelog_begins_with_this_version_and_versions_rise():
    titles = re.findall(r"^## ([\d.]+)", (TESTS.parent / "CHANGELOG.md").read_text(), re.M)
    versions = [tuple(map(int, title.split("."))) for title in titles]
    assert titles[0] == keras_accum.__version__ and versions == sorted(set(versions), reverse=True)
