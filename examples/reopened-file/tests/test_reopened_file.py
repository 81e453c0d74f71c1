SCRIPT = """
    import json, pathlib, torch

    model = torch.nn.Linear(2, 1)
    for step in range(20):
        if {when}:
            weights = json.loads(pathlib.Path("weights.json").read_text())
        (weights[0] * model(torch.ones(2))).backward()
"""
WEIGHTS = str([0.5] * 50_000)


def test_a_file_that_every_step_reads_is_found(lab):
    (finding,) = lab.probe(SCRIPT.format(when="True"), weights_json=WEIGHTS).findings("reopened-file")
    assert (finding.line, finding.title) == (6, "weights.json is read in every step")


def test_one_that_is_read_once_is_not(lab):
    assert lab.probe(SCRIPT.format(when="step == 0"), weights_json=WEIGHTS).state("reopened-file") == "passed"
