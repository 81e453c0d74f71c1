from advisor.analysis.variables import readers
from advisor.patching import Source

SCRIPT = """\
logits = 1
def own(flag):
    if flag:
        logits = 2
    return logits
def shared(flag):
    global logits
    if flag:
        logits = 3
    return logits
def by_default(first=logits):
    logits = first
"""


def test_a_function_reads_a_global_unless_it_assigns_that_name_itself():
    source = Source("train.py", SCRIPT)
    lines = {source.site(each).line for each in readers(source, source.statement_at(1), "logits")}
    assert 5 not in lines and {10, 11} <= lines
