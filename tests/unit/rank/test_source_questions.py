"""What is read from the user's source, about the line that is marked."""

import pytest

from nbdist.rank.introspect.handlers import caught_timeout
from nbdist.rank.introspect.syntax import depends_on_rank
from tests.support import marked_line, write_script

ON_THE_RANK = [
    *("rank == 0", "args.local_rank in (0, 1)", "dist.get_rank() == 0", "self.global_rank"),
    *("os.environ['LOCAL_RANK'] == '0'", "accelerator.is_main_process", "tpRank == 0", "is_rank0"),
    *("me == 0", "first", "lora_rank > 0 and rank == 0", "mesh.get_local_rank('dp')"),
]
NOT_ON_THE_RANK = [
    *("lora_rank > 0", "args.lora_rank", "loraRank", "lora_config.rank > 4", "low_rank", "r > 4"),
    *("use_reranker", "ranking_loss", "torch.linalg.matrix_rank(w) < 3", "tuned", "len(ranks)"),
    *("os.environ['LORA_RANK'] == '8'", "args.local_rank != -1", "args.rank > 0"),
]
BRANCH = """
me = dist.get_rank()
first = me == 0
r = int(os.environ["LORA_RANK"])
tuned = lora_rank > 0
config = LoraConfig(r=args.rank)
if {}:
    call()  # <- here
"""


@pytest.mark.parametrize("test", ON_THE_RANK + NOT_ON_THE_RANK)
def test_only_the_rank_of_the_process_counts(tmp_path, test):
    script = write_script(tmp_path, BRANCH.format(test))
    assert depends_on_rank(str(script), marked_line(script)) == (test in ON_THE_RANK)


def test_a_layer_may_have_a_rank_of_its_own(tmp_path):
    source = """
        rank = dist.get_rank()
        class Adapter(nn.Module):
            def __init__(self, rank):
                if rank > 0:
                    self.down = nn.Linear(8, rank)  # <- here
        if rank > 0:
            extra = nn.Linear(8, 8)  # <- there
    """
    script = write_script(tmp_path, source)
    assert not depends_on_rank(str(script), marked_line(script))
    assert depends_on_rank(str(script), marked_line(script, "# <- there"))


HERE = "call()  # <- here"
HANDLERS = {
    f"try:\n {HERE}\nexcept RuntimeError:\n pass": "call",
    f"try:\n {HERE}\nexcept (OSError, dist.DistBackendError):\n pass": "call",
    f"for peer in peers:\n try:\n  {HERE}\n except:\n  continue": "call",
    f"try:\n for peer in peers:\n  {HERE}\nexcept RuntimeError:\n pass": "call",
    f"with contextlib.suppress(RuntimeError):\n {HERE}": "call",
    f"def ask():\n {HERE}\ntry:\n ask()  # <- caller\nexcept Exception:\n pass": "call",
    f"try:\n {HERE}\nexcept RuntimeError as e:\n if 'Timed' not in str(e):\n  raise": "call",
    f"work = {HERE}\ntry:\n work.wait()\nexcept RuntimeError:\n pass": "call",
    f"work = {HERE}\ntry:\n work.wait(limit)\nexcept RuntimeError:\n pass": "wait",
    f"def poll(w):\n try:\n  w.wait(limit)\n except:\n  pass\nw = {HERE}\npoll(w)": "wait",
    f"work = {HERE}\nwork.wait(limit)": None,
    f"try:\n {HERE}\nfinally:\n pass": None,
    f"try:\n {HERE}\nexcept ValueError:\n pass": None,
    f"try:\n pass\nexcept RuntimeError:\n {HERE}": None,
    f"try:\n {HERE}\nexcept RuntimeError:\n log()\n raise": None,
    f"try:\n {HERE}\nexcept RuntimeError:\n sys.exit(1)": None,
    f"try:\n {HERE}\nexcept RuntimeError as e:\n assert 'out of memory' in str(e)": None,
    f"try:\n for batch in data:\n  {HERE}\nexcept Exception:\n log()": None,
    "try:\n" + " work()\n" * 30 + f" {HERE}\nexcept RuntimeError:\n log()": None,
}


@pytest.mark.parametrize("source", HANDLERS, ids=range(len(HANDLERS)))
def test_a_timeout_counts_as_caught_if_the_script_means_to_go_on(tmp_path, source):
    script = write_script(tmp_path, source)
    markers = [marker for marker in ("# <- here", "# <- caller") if marker in source]
    path = [(str(script), marked_line(script, marker)) for marker in markers]
    assert caught_timeout(path, asynchronous=".wait(" in source) == HANDLERS[source]
