import pytest

from nbdist.cli.options import (
    HelpShown,
    Parser,
    add_launch_options,
    add_record_option,
    launch_options,
    parse,
)
from nbdist.errors import NbdistError
from nbdist.launching import LaunchOptions, resolve
from nbdist.launching.resolution import with_options
from nbdist.magics.cells import parse_ranks


def parser(*positionals):
    parser = Parser(prog="nbdist run")
    add_launch_options(parser)
    add_record_option(parser)
    for name in positionals:
        parser.add_argument(name)
    return parser


def test_every_option():
    line = "-n2 --device=cpu --env A=b=c --memory-limit 1KiB --memory-limit 1=2KiB --cold"
    namespace, rest = parse(parser(), [*line.split(), "--track-memory", "--hang-timeout", "5"])
    limits = {None: 1024, 1: 2048}
    assert launch_options(namespace) == LaunchOptions(
        2, "cpu", {"A": "b=c"}, False, 5, limits, True
    )
    assert rest == []


@pytest.mark.parametrize("command", ["a.py -n 3 -- --help", "-m pkg --warm", "A=1 torchrun a.py"])
@pytest.mark.parametrize("ours", ["-n 2 batch=1..8", "batch=1..8 -n 2", "batch=1..8 -n 2 --"])
def test_the_command_is_left_untouched(ours, command):
    namespace, rest = parse(parser("range"), f"{ours} {command}".split())
    assert (namespace.nproc, namespace.range, rest) == (2, "batch=1..8", command.split())


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--dev cpu a.py", "no option --dev; did you mean --device"),
        ("--recrod a a.py", "did you mean --record"),
        ("--nproc_per_node 2 a.py", "did you mean --nproc"),
        ("--hold 5 a.py", "no option --hold; see nbdist run --help"),
        ("--record torchrun --standalone a.py", "needs a file before torchrun"),
        ("-n two a.py", "'two'"),
        ("-n", "expected one argument"),
        ("--warm --cold", "not allowed"),
        ("--env A", "NAME=VALUE"),
        ("--memory-limit first=1G", "RANK=SIZE"),
    ],
)
def test_a_wrong_option_is_named(line, named):
    with pytest.raises(NbdistError, match=named):
        launch_options(parse(parser(), line.split())[0])


def test_help(capsys):
    with pytest.raises(HelpShown):
        parse(parser(), ["--help"])
    assert "--memory-limit" in capsys.readouterr().out


def test_options_that_are_given_again_replace_the_launchs_own():
    spec = resolve("", LaunchOptions(2, "cpu", {"A": "1"}, memory_limits={1: 10}))
    given = LaunchOptions(env={"B": "2"}, warm=False, memory_limits={0: 20}, track_memory=True)
    spec = with_options(spec, given)
    both = {"A": "1", "B": "2"}
    assert spec.options == LaunchOptions(2, "cpu", both, False, None, {0: 20, 1: 10}, True)

    spec = with_options(spec, LaunchOptions(nnodes=2, memory_limits={None: 30}))
    assert (spec.machines, spec.nproc, spec.env) == (2, 4, both)
    assert spec.options.memory_limits == {None: 30}


def test_a_span_of_ranks_cannot_run_downwards():
    assert parse_ranks("0, 2-3") == [0, 2, 3]
    with pytest.raises(NbdistError, match="not '0,3-2'"):
        parse_ranks("0,3-2")


@pytest.mark.parametrize("line", ["-- --lr 1", "A=1 -- --lr 1", "A=1 --lr 1"])
def test_a_cell_gets_its_flags_without_the_separator(line):
    _, words = parse(parser(), line.split())
    assert resolve(words, LaunchOptions(device="cpu"), cell="pass").program.args == ("--lr", "1")
