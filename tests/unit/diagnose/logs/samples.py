"""Helpers for the logs that the tests make."""

from pathlib import Path

SCRIPT = Path(__file__).parent / "scripts" / "train.py"
SITE = "/opt/venv/lib/python3.11/site-packages"
STEPS = "".join(f"{{'loss': 2.{n}, 'grad_norm': 1.5, 'epoch': 0.{n}}}\n" for n in range(1, 8))


def marked_line(fault):
    lines = SCRIPT.read_text().splitlines()
    return next((n for n, line in enumerate(lines, 1) if line.endswith(f"# here: {fault}")), None)


def answer(verdict):
    """What every mangling of a log must leave as it is."""
    line = verdict.location.line if verdict.location else None
    return verdict.outcome, verdict.cause, verdict.ranks[:1], verdict.stage, line


def traceback(error, *frames, rank=None):
    """A traceback through `file:function` or `file:function:source` frames of libraries."""
    lines = ["Traceback (most recent call last):", '  File "train.py", line 12, in <module>']
    lines.append("    main()")
    for frame in frames:
        file, function, source = (*frame.split(":", 2), "return call()")[:3]
        lines += [f'  File "{SITE}/{file}", line 99, in {function}', f"    {source}"]
    prefix = "" if rank is None else f"[rank{rank}]: "
    return "".join(f"{prefix}{line}\n" for line in [*lines, *error.split("\n")])


def summary(*exits):
    """torchrun's last words for (rank, code) pairs, the root cause first."""
    blocks = [
        f"[{n}]:\n  host      : gpu7\n  rank      : {rank} (local_rank: {rank % 8})\n"
        f"  exitcode  : {code} (pid: {400 + rank})\n  error_file: <N/A>\n"
        for n, (rank, code) in enumerate(exits)
    ]
    return (
        f"torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n{'=' * 60}\n"
        f"train.py FAILED\nFailures:\n{''.join(blocks[1:])}"
        f"Root Cause (first observed failure):\n{blocks[0]}{'=' * 60}\n"
    )


def watchdog(rank, seq=7, op="ALLREDUCE", size=1):
    return (
        f"[rank{rank}]:[E704 12:10:01.000000001 ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog "
        f"caught collective operation timeout: WorkNCCL(SeqNum={seq}, OpType={op}, NumelIn={size}, "
        f"NumelOut={size}, Timeout(ms)=600000) ran for 600020 milliseconds before timing out.\n"
    )


def out_of_memory(*, own, free, total=80, wanted=1, others=""):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {wanted:.2f} GiB. GPU 2 "
        f"has a total capacity of {total:.2f} GiB of which {free:.2f} GiB is free. {others}Of the "
        f"allocated memory {own:.2f} GiB is allocated by PyTorch, and 100.00 MiB is reserved by "
        "PyTorch but unallocated."
    )
