import pytest

from advisor.analysis import taped


@pytest.fixture(autouse=True)
def any_cost_matters(monkeypatch):
    """These scripts are tiny, and their times are noise."""
    monkeypatch.setattr(taped, "SMALLEST_SHARE", 0)
