"""Bisecting commands that are run as they are."""

import nbdist

LIMIT = 4 * 2**20
ROW = 4 * 2**14


def files_of(folder):
    return {file: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def test_a_shell_script_is_bisected_in_the_sandbox_and_after_a_launch(folder):
    script = folder / "train.sh"
    script.write_text(script.read_text().replace('"$@"', '--batch-size "$((RANKS * 2))"'))
    (folder / "train.log").write_text("last week's")
    before = files_of(folder)
    search = nbdist.bisect("batch_size=1..64", "bash train.sh", device="cpu", memory_limit=LIMIT)
    assert (search.status, search.fails) == ("done", search.fits + 1)
    assert LIMIT / 4 < search.fits * ROW < LIMIT / 2  # the batch, and products of its size
    assert files_of(folder) == before

    with nbdist.launch("bash train.sh", device="cpu", memory_limit=LIMIT) as cluster:
        cluster.wait()
        again = nbdist.bisect(f"batch_size={search.fits}..{search.fails}")
    assert (again.fits, again.fails) == (search.fits, search.fails)
    assert (folder / "prepared.txt").read_text() == "preparing\n"


def test_a_job_that_spawns_its_ranks_is_bisected_in_the_sandbox(folder):
    command = "python spawn.py --batch-size 2"
    search = nbdist.bisect("batch_size=64..65", command, device="cpu", memory_limit=LIMIT)
    assert (search.status, search.fits, search.fails) == ("done", None, 64)
    assert not (folder / "parent.txt").exists()
