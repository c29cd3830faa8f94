import numpy as np
import pytest

from pymc_postbayes.core import stored


def test_round_trip_and_refusals(tmp_path):
    path = tmp_path / "state"
    stored.save(path, "thing", 2, {"count": 3}, {"x": np.arange(3.0)})
    found = stored.load(path, "thing", 2)
    assert (found.version, found.metadata) == (2, {"count": 3})
    np.testing.assert_array_equal(found.arrays["x"], [0, 1, 2])
    with pytest.raises(ValueError, match="holds a thing, not a fit"):
        stored.load(path, "fit", 2)
    with pytest.raises(ValueError, match="upgrade"):
        stored.load(path, "thing", 1)
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(ValueError, match="damaged"):
        stored.load(path, "thing", 2)


def test_a_failed_write_keeps_the_earlier_file(tmp_path):
    path = tmp_path / "state"
    stored.save(path, "thing", 1, {}, {"x": np.ones(1)})
    with pytest.raises(ValueError, match="pickle"):
        stored.save(path, "thing", 1, {}, {"x": np.array([object()])})
    assert stored.load(path, "thing", 1).arrays["x"] == 1
    assert list(tmp_path.iterdir()) == [path]
