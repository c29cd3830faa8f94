import re
from pathlib import Path

import matplotlib.pyplot as plt

from pymc_postbayes import demo


def test_demo(tmp_path, capsys):
    demo.main(["--figure", str(tmp_path / "figure.png")])
    assert "outliers: [1, 3, 4, 21]" in capsys.readouterr().out
    assert plt.imread(tmp_path / "figure.png").std() > 0
    plt.close("all")


def test_readme():
    readme, names = (Path(__file__).parents[1] / "README.md").read_text(), {}
    exec(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0], names)
    weights = names["robust"].robust_weight["y"].to_series()
    assert weights.index[weights < 0.1].tolist() == [1, 3, 4, 21]
    plt.close("all")
