import logging
import re
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def assert_same_text(printed, stored):
    """Compare words exactly, and numbers roughly: seeded draws vary a little between platforms."""
    stale = "If the change is meant, run `make notebooks`."
    assert NUMBER.sub("#", printed).split() == NUMBER.sub("#", stored).split(), stale
    new, old = ([float(each) for each in NUMBER.findall(text)] for text in (printed, stored))
    assert new == pytest.approx(old, rel=0.15, abs=0.03), stale


@pytest.fixture
def figures(monkeypatch):
    """Draw and collect what `plt.show` is given, and undo a notebook's settings afterwards."""
    shown, logger = [], logging.getLogger("pymc")
    level = logger.level

    def show():
        plt.gcf().canvas.draw()
        shown.append(plt.gcf())
        plt.close("all")

    monkeypatch.setattr(plt, "show", show)
    with plt.rc_context():
        yield shown
    logger.setLevel(level)


@each_notebook
def test_notebook_gives_its_stored_outputs(path, figures, capsys):
    names = {"__name__": "__main__"}
    for cell in code_cells(path):
        figures.clear()
        exec(compile(cell.source, f"{path.name}, cell {cell.execution_count}", "exec"), names)
        stored = "".join(output.get("text", "") for output in cell.outputs)
        assert_same_text(capsys.readouterr().out, stored)
        assert len(figures) == sum("image/png" in each.get("data", {}) for each in cell.outputs)


@each_notebook
def test_notebook_is_stored_from_one_clean_run(path):
    cells = code_cells(path)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    for output in (output for cell in cells for output in cell.outputs):
        assert output.get("name") == "stdout" or "image/png" in output.get("data", {})


def test_manual_links_every_notebook():
    linked = re.findall(r"\.\./notebooks/(\w+\.ipynb)", (ROOT / "docs/index.md").read_text("utf-8"))
    assert linked == [path.name for path in NOTEBOOKS] != []
