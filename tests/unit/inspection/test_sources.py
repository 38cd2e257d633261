"""Which earlier `if` on the rank may have put the ranks out of step."""

import math

import pytest

from nbdist.inspection.sources import Sources

SCRIPT = """\
def mean(value):
    dist.all_reduce(value)

def validate():
    return mean(loss)

def predict():
    return model(batch)

def sample():
    return predict()

def train():
    if rank == 0:
        {call}
    dist.barrier()
"""


@pytest.mark.parametrize(
    ("call", "line"),
    [
        ("validate()", 14),
        ("predict()", 14),
        ("dist.new_group([0])", 14),
        ("dist.send(batch, 1)", None),
        ("sample()", None),
        ("invalidate()", None),
    ],
)
def test_only_a_call_that_needs_all_ranks_counts(tmp_path, call, line):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT.format(call=call))
    sources = Sources(math.inf)
    branch = sources.one_sided_before(sources.frames([(str(script), 16, "train")]))
    assert (branch and branch.line) == line
