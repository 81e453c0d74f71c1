"""Code that pip installed is not the user's, whatever its folder is called."""

from advisor.testing import write

SCRIPT = """
    import sys
    sys.path.insert(0, "libraries")
    import bought, own, torch
    model = torch.nn.Linear(4, 4)
    for step in range(20):
        model(torch.ones(4)).sum().backward()
"""


def test_a_package_installed_with_target_is_left_alone(lab):
    write(lab.folder, SCRIPT, libraries__bought_py="size = 1", libraries__own_py="size = 2")
    (lab.folder / "libraries/bought-1.0.dist-info").mkdir()
    (lab.folder / "libraries/bought-1.0.dist-info/RECORD").write_text("bought.py,sha256=x,8\n")
    assert set(lab.probe().evidence.survey.sources) == {"train.py", "libraries/own.py"}
