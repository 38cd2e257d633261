import re
from argparse import Namespace

from nbdist.common.secrets import Secrets
from nbdist.rank.breaks.variables import describe_variables
from nbdist.views.source.listing import listing_html
from nbdist.views.source.tables import grouped, variables_html

SOURCE = '''\
password = read_password()
api_key = "k3y-0f-th3-us3r"  # <script>
pem = """one
two"""
last = 1
'''


def test_a_listing_loses_its_secrets_and_keeps_its_code_and_lines():
    page = listing_html(SOURCE, Secrets(["one\ntwo"]))
    assert not any(text in page for text in ("k3y", "one", "two", "<script>"))
    assert "read_password" in page
    assert re.search(r'data-line="5">.*last', page)


def test_variables_that_differ_come_first_and_no_code_of_the_users_runs():
    class Loud:
        def __repr__(self):
            raise AssertionError

    def variables(rank):
        own = {
            "loud": [Loud()],
            "args": Namespace(lr=0.1, password="hunter2"),
            "long": [*range(100), rank == 2],
            "hidden": re,
        }
        return describe_variables(own | ({"extra": "<b>"} if rank else {}))

    by_rank = {rank: variables(rank) for rank in range(4)}
    rows = grouped(by_rank)
    assert list(rows) == ["long", "extra", "loud", "args"]
    assert [value.ranks for value in rows["long"]] == [[0, 1, 3], [2]]
    assert rows["extra"] == [([1, 2, 3], "'<b>'"), ([0], "not defined")]
    assert rows["loud"][0].text == "[<Loud>]"
    assert not any(text in variables_html(by_rank, "") for text in ("hunter2", "<b>"))
