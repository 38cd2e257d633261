import ast
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbdist.machine.parsing import parse_python

SOURCE = "x = [(f(y), y + 1) for y in z]\n" * 500


def test_no_other_thread_gets_to_parse_in_the_middle():
    def let_another_thread_parse(*_):
        if threading.get_ident() == this_thread:
            pool.submit(ast.parse, "x").result()

    this_thread = threading.get_ident()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        gc.callbacks.append(let_another_thread_parse)
        try:
            tree = parse_python(SOURCE)
        finally:
            gc.callbacks.remove(let_another_thread_parse)
    assert len(tree.body) == 500


def test_the_collector_is_left_as_it_was():
    with pytest.raises(SyntaxError):
        parse_python("x =")
    assert gc.isenabled()
