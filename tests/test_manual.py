import re
from pathlib import Path

import pytest

import pymc_postbayes as pb

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("module", [pb, pb.gp, pb.kalman, pb.changepoint, pb.weights, pb.datasets])
def test_reference_lists_every_public_name(module):
    table = rf"currentmodule:: {re.escape(module.__name__)}\n(.*?)```"
    listed = " ".join(re.findall(table, (DOCS / "api.md").read_text("utf-8"), re.DOTALL)).split()
    public = {name for name in module.__all__ if callable(getattr(module, name))}
    assert public - set(listed) == set()


def test_first_page_example():
    names = {}
    exec(re.findall(r"```python\n(.*?)```", (DOCS / "index.md").read_text("utf-8"), re.S)[0], names)
    assert pb.outliers(names["fit"])["observed"].tolist() == [-44, -2]
