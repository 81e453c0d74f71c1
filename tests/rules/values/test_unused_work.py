RULE = "unused-work"
SCRIPT = """
    import torch
    from torch import nn

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.sigmoid())
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.words, self.norm = nn.Linear(8, 8), nn.Linear(8, 500), nn.BatchNorm1d(8)

        def forward(self, x):
            hidden = self.body(x)
            logits = self.words(hidden)
            return logits, hidden

    torch.manual_seed(0)
    net, average, history = Net(), torch.zeros(8), []
    weight = 0.0
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for epoch in range(2):
        for step in range(4):
            logits, hidden = net(torch.randn(16, 8))
            {}
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(net(torch.ones(2, 8))[0].shape)
"""


def script(*lines):
    return SCRIPT.format("\n            ".join(lines))


def test_a_dropped_output_is_skipped_for_that_caller_alone(lab):
    patched = lab.probe(script("loss = hidden.square().mean()")).proven(RULE)
    assert "if with_logits else None" in patched and patched.count("with_logits=False") == 1


def test_results_that_reach_something_by_any_way_are_no_finding(lab):
    probe = lab.probe(
        script(
            "net.norm(hidden)",
            "average.mul_(0.9).add_(hidden.detach().mean(0))",
            "history.append(logits.detach().std())",
            "table = torch.zeros(2, 8)",
            "row = table[0]",
            "table[0] = hidden.sum(0)",
            "weight = epoch / 1000 * (epoch > 5)",
            "loss = Scaled.apply(row).mean() + weight * hidden.exp().mean()",
        )
    )
    assert not probe.findings(RULE)


def test_what_is_read_later_or_draws_or_has_no_weight_is_named_and_left(lab):
    probe = lab.probe(
        script(
            "noisy = torch.nn.functional.dropout(torch.ones(300, 300))",
            "loss = hidden.square().mean() + weight * hidden.exp().mean()",
            "if epoch == 40: print(logits)",
        )
    )
    said = " ".join(each.declined or each.title for each in probe.findings(RULE))
    assert not probe.diagnose(RULE).candidates
    assert "random numbers" in said and "keeps `logits`" in said and "multiplied by zero" in said
