"""Padded batches of plain tensors, and logits in a model of the script's own."""

from dataclasses import replace

DATA = """
    import torch
    import torch.nn.functional as F
    from torch import nn

    torch.manual_seed(0)
    PAD, WIDTH, WORDS = 0, 96, 300

    def rows(longest=12):
        lengths = torch.randint(4, longest, (24,))
        lengths[21] = 80
        return torch.randint(1, WORDS, (24, WIDTH)) * (torch.arange(WIDTH) < lengths[:, None]), lengths

    class Net(nn.Module):
        def __init__(self, pool, dropout=0.0):
            super().__init__()
            self.words, self.pool, self.out = nn.Embedding(WORDS, 32), pool, nn.Linear(32, 1)
            self.body = nn.TransformerEncoderLayer(32, 2, 64, dropout, batch_first=True)

        def forward(self, ids, attention_mask=None):
            real = ids != PAD if attention_mask is None else attention_mask.bool()
            hidden = self.body(self.words(ids), src_key_padding_mask=~real)
            return self.out(self.pool(hidden, real[..., None])).square().mean()

    def masked_mean(hidden, real):
        return (hidden * real).sum(1) / real.sum(1)
"""
FORMS = """
    import torch
    from data import PAD, WORDS, Net, masked_mean, nn, rows

    (ids, _), (others, _), (steps, lengths) = rows(), rows(20), rows()
    plain, named, words, rnn = Net(masked_mean, 0.1), Net(masked_mean), nn.Embedding(WORDS, 32), nn.GRU(32, 64)
    optimizer = torch.optim.SGD(nn.ModuleList([plain, named, words, rnn]).parameters(), 0.01)

    def with_dictionary(batch):
        batch = {key: value.to("cpu") for key, value in batch.items()}
        return named(**batch)

    def time_first(tokens, ends):
        tokens = tokens.t()
        states, _ = rnn(words(tokens))
        return states[ends - 1, torch.arange(4)].square().mean()

    for epoch in range(2):
        for chosen in torch.arange(24).split(4):
            batch = ids[chosen]
            count = (batch != PAD).sum()
            loss = plain(batch) / count
            loss = loss + with_dictionary({"ids": others[chosen], "attention_mask": (others[chosen] > 0).long()})
            loss = loss + time_first(steps[chosen], lengths[chosen])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
"""
TRAPS = """
    import torch
    from data import PAD, WORDS, Net, nn, rows

    (a, _), (b, _), (c, _) = rows(), rows(), rows()
    mean, by_width = Net(lambda hidden, real: hidden.mean(1)), Net(lambda hidden, real: (hidden * real).mean(1))
    words, last = nn.Embedding(WORDS, 32), nn.GRU(32, 32, batch_first=True)
    optimizer = torch.optim.SGD(nn.ModuleList([mean, by_width, words, last]).parameters(), 0.01)

    def over_all_positions(ids):
        return mean(ids, ids != PAD)

    def divided_by_the_width(ids):
        return by_width(ids)

    def last_state(ids):
        return last(words(ids))[1].square().mean()

    for epoch in range(2):
        for chosen in torch.arange(24).split(4):
            loss = over_all_positions(a[chosen]) + divided_by_the_width(b[chosen]) + last_state(c[chosen])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
"""
PACKED_AND_MASKED = """
    import torch
    from data import WORDS, F, nn, rows

    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.rnn, self.out = nn.Embedding(WORDS, 16), nn.GRU(16, 16), nn.Linear(16, 4000)

        def forward(self, ids, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(self.words(ids), lengths, True, False)
            return self.out(nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], True)[0])

    (ids, lengths), model = rows(40), Tagger()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for epoch in range(2):
        for batch, ends in zip(ids.split(4), lengths.split(4)):
            logits = model(batch, ends)
            labels = batch[:, : logits.size(1)].clone()
            labels[:, 2:] = -100
            optimizer.zero_grad()
            F.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
            optimizer.step()
"""


def test_batches_are_cut_to_their_longest_row_and_a_long_sample_stays_whole(lab):
    probe = lab.probe(FORMS, data_py=DATA)
    fixes = [each.alternatives[0] for each in probe.diagnose("padding").candidates]
    assert sorted(each.line for each in probe.findings("padding")) == [8, 12, 19]
    together = replace(fixes[0], edits=[edit for fix in fixes for edit in fix.edits])
    code = probe.patched(together)
    assert "longest = int((batch != PAD).any(0).cumsum(0).argmax()) + 1" in code
    assert 'batch["attention_mask"] = batch["attention_mask"][:, :longest].contiguous()' in code
    assert "longest = int(ends.max())\n    tokens = tokens[:longest]" in code
    result = probe.gate(together)
    assert (result.passed, result.effect) == (True, "random-stream"), result.checks

    compiled = replace(probe.evidence.live, plan=probe.evidence.plan.model_copy(update={"compiles": True}))
    findings = replace(probe, evidence=replace(probe.evidence, probed=compiled)).findings("padding")
    assert all("compiled" in each.declined for each in findings)


def test_padding_that_reaches_the_result_is_not_cut(lab):
    probe = lab.probe(TRAPS, data_py=DATA)
    findings = {each.line: each for each in probe.findings("padding")}
    assert sorted(findings) == [9, 12], "a last state has no mask, so its padding is part of the model"
    assert "get a gradient" in findings[9].declined
    assert probe.gate(probe.fix("padding")).verdict == "different"


def test_a_packed_batch_is_no_finding_but_its_unlabelled_logits_are(lab):
    probe = lab.probe(PACKED_AND_MASKED, data_py=DATA)
    assert probe.state("padding") == "passed"
    (finding,) = probe.findings("unlabelled-logits")
    assert finding.line == 17 and "not a Hugging Face" in finding.declined and finding.advice
