from advisor.trials.search.bundles import as_one_fix

RULE = "dear-operator"
SCRIPT = """
    import torch
    import torch.nn.functional as F
    from torch import nn

    torch.manual_seed(0)
    table = nn.Parameter(torch.randn(64, 32))
    layer, head = nn.Conv2d(1, 4, (3, 32), stride=(2, 1), padding=(1, 0)), nn.Linear(32, 300)
    graph = (torch.rand(48, 64) < 0.1).float().to_sparse()
    optimizer = torch.optim.SGD([table, *layer.parameters(), *head.parameters()], lr=0.001)

    def loss_of(x, y):
    {}

    for epoch in range(2):
        for step in range(4):
            loss = loss_of(torch.randn(64, 32) + table, torch.randint(300, (64,)))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            outputs = []
            for batch in torch.randn(400, 32).split(200):
                outputs.append(head(batch))
            {}
"""


def script(*lines, evaluation="print(len(outputs))"):
    return SCRIPT.format("\n    ".join(f"    {line}" for line in lines), evaluation)


def all_fixes(probe):
    return [each.alternatives[0] for each in probe.diagnose(RULE).candidates]


def test_each_kind_gets_its_cheap_equal_and_all_pass_the_gate(lab):
    probe = lab.probe(
        script(
            "gap = x[:, None] - table",
            "near = torch.sum(gap.pow(2), -1)",
            "alike = (x.unsqueeze(0) * table.unsqueeze(1)).sum(dim=2)",
            "own = torch.diag(x @ table.T)",
            "solved = torch.inverse(x.T @ x + torch.eye(32)) @ table[0]",
            "if step == 2: graph._values().mul_(0.5)",
            "spread = torch.spmm(graph, x)",
            "found = layer(x[None, None]) + layer(torch.ones(1, 1, 3, 33)).mean()",
            "target = F.one_hot(y, 300).float() * 0.9 + 0.1 / 300",
            "fit = (head(x).log_softmax(-1) * target).sum(-1)",
            "return sum(each.square().mean() for each in (near / 99, alike, own / 9, solved, spread, found, fit))",
            evaluation="scores = torch.cat(outputs, dim=0)\n            print(scores.argmax(1).sum().item())",
        )
    )
    assert [each.declined for each in probe.findings(RULE)] == [None] * 7
    fix = as_one_fix(all_fixes(probe))
    result, patched = probe.gate(fix), probe.patched(fix)
    assert result.passed, str([each.detail for each in result.checks if not each.passed])
    for code in (
        "squared_distances(x[:, None], table)",
        'einsum("abc...,abc...->ab..."',
        "linalg.solve(",
        "y, 0.9 + 0.1",
    ):
        assert code in patched
    assert "head(batch).argmax(dim=1)" in patched and "sparse_product(graph, x)" in patched


def test_other_spellings_and_products_with_zeros_get_their_cheap_equals(lab):
    probe = lab.probe(
        script(
            "left = x.unsqueeze(1).expand(64, 64, 32)",
            "near = torch.pow(left - table[None].repeat(64, 1, 1), 2).mean(2)",
            "apart = (x[:, None] - x).norm(p=2, dim=-1)",
            "alike = F.cosine_similarity(x[:, None], table[None], dim=2)",
            "found = F.one_hot(y, 300).float() @ head.weight",
            "scaled = torch.diag(x[:, 0]) @ table",
            "last = head(x.view(4, 16, 32))[:, -1]",
            "wide = x.repeat(1, 64).view(2, 32, 2048).relu()",
            "rows, state = x[:0], 0",
            "for t in range(1, 20):",
            "    state = torch.tanh(state + wide[:, t, :8])",
            "    rows = torch.cat([rows, x[t][None] * 2])",
            "parts = near, apart, alike, found, scaled, last, state, rows, wide.norm(dim=0)",
            "return sum(each.square().mean() for each in parts)",
        )
    )
    assert [each.declined for each in probe.findings(RULE)] == [None] * 6
    fix = as_one_fix(all_fixes(probe))
    result, patched = probe.gate(fix), probe.patched(fix)
    assert result.passed, str([each.detail for each in result.checks if not each.passed])
    for code in ("distances(x.unsqueeze(1), table[None])", "distances(x[:, None], x)", "cosines(x", "F.embedding(y"):
        assert code in patched
    assert "torch.diag" not in patched and "wide_slices[t][:, :8]" in patched


def test_a_repeat_that_tiles_and_a_selection_of_outputs_keep_their_code(lab):
    probe = lab.probe(
        script(
            "tiled = (x[:2, None].repeat(32, 64, 1) - table[None]).square().sum(-1)",
            "sums = (x[:, None] - table).norm(p=1, dim=-1)",
            "picked = head(x.view(4, 16, 32))[:, -1, y.new_tensor(range(300)).flip(0)]",
            "return tiled.mean() + sums.mean() + (picked * torch.arange(300)).mean()",
        )
    )
    assert len(probe.findings(RULE)) == 2 and not all_fixes(probe)


def test_a_temporary_that_other_code_may_read_and_a_hooked_layer_keep_their_code(lab):
    probe = lab.probe(
        script(
            "gap = x[:, None] - table",
            "near = (gap**2).sum(-1)",
            "if epoch == 40:",
            "    print(gap.max(), outputs[0])",
            "    layer.register_forward_hook(lambda *seen: 2 * seen[2])",
            "hit = F.one_hot(y, 300) * torch.rand(300)",
            "fit = (hit * head(x)).sum(1)",
            "rows = x[:0]",
            "for row in x[:12]:",
            "    rows = torch.cat([rows, row[None] * len(rows)])",
            "return near.mean() + layer(x[None, None]).mean() + fit.mean() + rows.mean()",
            evaluation="print(torch.cat(outputs).argmax(1).sum().item())",
        )
    )
    reasons = " ".join(each.declined or each.title for each in probe.findings(RULE))
    assert not all_fixes(probe)
    for said in (
        "`gap` is also read",
        "hook",
        "`outputs` is also",
        "more with `rows`",
        "target",
    ):
        assert said in reasons


def test_large_tensors_that_are_needed_are_no_finding(lab):
    probe = lab.probe(
        script(
            "attention = torch.tanh(x[:, None] + table).sum(-1)",
            "scores = x @ table.T",
            "fresh = (torch.rand(48, 64) < 0.1).float().to_sparse()",
            "return attention.mean() + (scores.diag() - scores.logsumexp(1)).mean() + (fresh @ x).mean()",
            evaluation="print(torch.cat(outputs).mean(0).max().item())",
        )
    )
    assert probe.state(RULE) == "passed"


def test_a_layer_on_pairs_is_split_and_other_copies_are_named(lab):
    probe = lab.probe(
        script(
            "left = x[:, None, :20].expand(64, 64, 20)",
            "pairs = torch.cat([left, table[:, :12].unsqueeze(0).repeat(64, 1, 1)], dim=-1)",
            "scores = head(pairs).tanh()",
            "tiled = head(torch.cat([x[:, :16].repeat(64, 1), table[:, :16].repeat_interleave(64, 0)], 1)).tanh()",
            "keys = (x * 2)[None].expand(64, 64, 32)[torch.arange(64)[:, None], torch.randint(64, (64, 60))]",
            "sampled = x[:, None] @ keys.transpose(1, 2)",
            "return (scores * torch.arange(64)[:, None]).mean() + tiled.mean() + sampled.mean()",
        )
    )
    assert sorted(each.line for each in probe.findings(RULE))[-1] == 16 and len(probe.findings(RULE)) == 2
    (fix,) = all_fixes(probe)
    assert "linear_of_parts(head, x[:, None, :20], table[:, :12].unsqueeze(0))" in probe.patched(fix)
    assert "tiled = head(torch.cat(" in probe.patched(fix)
    result = probe.gate(fix)
    assert result.passed, str([each.detail for each in result.checks if not each.passed])
