REPLAY = """
    import torch

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    seen = 0
    for episode in range(4):
        for moment in range(30):
            seen += 1
            if seen > 40:
                for update in range(2):
                    model(torch.ones(2)).sum().backward()
                    optimizer.step()
"""


def test_updates_that_begin_within_a_later_episode_are_reached(lab):
    assert lab.probe(REPLAY).evidence.survey.backwards
