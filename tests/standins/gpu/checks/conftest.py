"""Runs each check in fresh processes: one, or as many as its `ranks` marker says.

A context in pytest's own process would take memory from every later test.
"""

import inspect
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time

import pytest

TIME_LIMIT = 240


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    check = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(check).parameters}
    marker = pyfuncitem.get_closest_marker("ranks", pytest.mark.ranks(1).mark)
    run_ranks(check, arguments, marker.args[0], marker.kwargs)
    return True


def run_ranks(check, arguments, size, variables):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "torch", "torch._dynamo"])  # seconds for each rank
    with tempfile.TemporaryDirectory() as folder:
        shared = {**variables, "WORLD_SIZE": str(size), "CHECK_FOLDER": folder}
        ranks = [
            context.Process(target=run_rank, args=(check, arguments, shared | {"RANK": str(rank)}))
            for rank in range(size)
        ]
        for rank in ranks:
            rank.start()
        try:
            wait_for_success(ranks)
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()


def run_rank(check, arguments, variables):
    os.environ.update(variables)
    check(**arguments)


def wait_for_success(ranks):
    deadline = time.monotonic() + TIME_LIMIT
    running = {process.sentinel: rank for rank, process in enumerate(ranks)}
    while running:
        ended = multiprocessing.connection.wait(running, deadline - time.monotonic())
        if not ended:
            pytest.fail(f"ranks {list(running.values())} did not end", pytrace=False)
        rank = running.pop(ended[0])
        ranks[rank].join()
        if status := ranks[rank].exitcode:
            pytest.fail(f"rank {rank} ended with status {status}", pytrace=False)
