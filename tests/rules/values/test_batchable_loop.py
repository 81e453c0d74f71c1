from advisor.trials.search.bundles import as_one_fix

RULE = "batchable-loop"
SCRIPT = """
    import torch

    def loss_of(x):
        {}

    torch.manual_seed(0)
    net = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.001)
    for epoch in range(2):
        for step in range(4):
            loss = loss_of(net(torch.randn(18, 4)))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
"""


def script(*lines):
    return SCRIPT.format("\n        ".join(lines))


def test_cells_lists_and_sums_are_computed_in_one_batch(lab):
    probe = lab.probe(
        script(
            "table, rows, total = x.new_zeros(18, 3), [], 0",
            "for i in range(len(x)):",
            "    for j in range(3):",
            "        gap = x[i] - x[j]",
            "        table[i, j] = gap.square().sum()",
            "        table[i, j] = gap.abs().sum()",
            "for k in range(len(x)):",
            "    rows.append(x[k].softmax(0))",
            "    total += torch.dot(x[k], x[0])",
            "return table.mean() + torch.stack(rows)[3].std() + total",
        )
    )
    fixes = [each.alternatives[0] for each in probe.diagnose(RULE).candidates]
    assert len(fixes) == 2, probe.findings(RULE)
    result = probe.gate(as_one_fix(fixes))
    assert result.passed, result.checks


def test_rows_layers_comprehensions_and_counts_are_batched_too(lab):
    probe = lab.probe(
        script(
            "total, joined, counts = 0, x[:1], torch.zeros(4, 4)",
            "for row, other in zip(x, torch.cat([x, x]).flip(0)):",
            "    total = total - net(row).tanh() @ other",
            "for i, line in enumerate(x):",
            "    joined = torch.cat([joined, (line * x[-1 - i])[None]], dim=0)",
            "for high, low in zip(x.argmax(1), x.argmin(1)):",
            "    counts[high, low] += 1",
            "spread = torch.stack([x[k].std() for k in range(len(x))])",
            "return total + joined[3:].mean() + (counts @ x[0]).sum() + spread[2]",
        )
    )
    fixes = [each.alternatives[0] for each in probe.diagnose(RULE).candidates]
    assert len(fixes) == 4, [each.declined for each in probe.findings(RULE)]
    result = probe.gate(as_one_fix(fixes))
    assert result.passed, str([each.detail for each in result.checks if not each.passed])


def test_loops_whose_iterations_are_not_independent_keep_their_code(lab):
    probe = lab.probe(
        script(
            "state, noisy, order, late = x[0], [], list(range(18)), x.new_zeros(18)",
            "for i in range(18):",
            "    state = torch.tanh(state + x[i])",
            "for j in range(18):",
            "    noisy.append(x[j] * torch.rand(4))",
            "for k in range(18):",
            "    noisy.append(x[order[k]] * 2)",
            "for m in range(18):",
            "    late[m] = x[m].sum()",
            "return state.sum() + torch.stack(noisy).mean() + late[m]",
        )
    )
    reasons = {each.line: each.declined for each in probe.findings(RULE)}
    assert sorted(reasons) == [7, 9, 11]
    assert "`torch.rand`" in reasons[7] and "more than an index" in reasons[9] and "after the loop" in reasons[11]


def test_numbers_that_are_written_cell_by_cell_are_written_by_rows(lab):
    probe = lab.probe(
        script(
            "words = [[(3 * i + j) % 7 for j in range(i)] for i in range(9)]",
            "ids, sums, late = torch.zeros(9, 8).long(), torch.ones(20), torch.zeros(20)",
            "for i, sentence in enumerate(words):",
            "    for j, word in enumerate(sentence):",
            "        ids[i][j] = word + 0.5 if word else 9",
            "for k in range(20):",
            "    sums[k] = len(sums.shape) + k",
            "for m in range(20):",
            "    late[m] = m / 3",
            "return x.mean() * (ids * torch.arange(8)).sum() / (sums.sum() + late[m])",
        )
    )
    assert [each.declined is None for each in sorted(probe.findings(RULE), key=lambda e: e.line)] == [
        True,
        False,
        False,
    ]
    fix = probe.diagnose(RULE).candidates[0].alternatives[0]
    assert "ids[i][:len(row_values)] = ids[i].new_tensor(row_values)" in probe.patched(fix)
    result = probe.gate(fix)
    assert result.passed and result.effect == "exact", result.checks
