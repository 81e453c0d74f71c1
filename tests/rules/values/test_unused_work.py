from advisor.trials.search.bundles import as_one_fix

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
            "edges = torch.cat([torch.arange(4).repeat(2, 1) + start for start in (0, 4)], 1)",
            "row = torch.sparse.FloatTensor(edges, torch.ones(8), (8, 8)) @ row[:, None]",
            "del edges",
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
    said = " ".join(f"{each.title} {each.declined}" for each in probe.findings(RULE))
    assert not probe.diagnose(RULE).candidates
    assert "random numbers" in said and "keeps `logits`" in said and "multiplied by zero" in said


def test_work_moves_to_its_reader_and_waits_for_its_weight(lab):
    text = script(
        "pairs = torch.cdist(hidden, hidden)",
        "spread = pairs.exp().mean()",
        "rank = torch.linalg.svdvals(hidden.detach()).sum()",
        "own = hidden.detach().relu().std()",
        "mixed, _ = attention(hidden, hidden, hidden)",
        "loss = mixed.square().mean() + logits.mean() + weight * spread",
        "if step == 3:",
        "    print(rank)",
    )
    text = text.replace("    weight = 0.0", "    weight = 0.0\n    attention = nn.MultiheadAttention(8, 2)")
    probe = lab.probe(text.replace("    print(net(", "        print(own)\n    print(net("))
    fix = as_one_fix([each.alternatives[0] for each in probe.diagnose(RULE).candidates])
    result, patched = probe.gate(fix), probe.patched(fix)
    assert result.passed, result.checks
    for code in (
        "if weight:\n            pairs =",
        "3:\n            rank =",
        "step()\n    own =",
        "need_weights=False",
    ):
        assert code in patched


def test_a_figure_of_the_weights_is_not_moved_past_their_update(lab):
    text = script("loss = hidden.mean() + logits.mean()", "size = torch.linalg.svdvals(net.body.weight.detach()).sum()")
    (finding,) = lab.probe(text.replace("    print(net(", "        print(size)\n    print(net(")).findings(RULE)
    assert "lasting tensor" in finding.declined
