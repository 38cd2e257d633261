"""What launchers, terminals, web pages and people do to a log."""

import gzip
import html
import json
import re
import textwrap

PREFIXES = {
    "srun": "0: ",
    "pdsh": "node-07: ",
    "address": "10.0.0.7: ",
    "ray": "(TrainWorker pid=4242, ip=10.0.0.7) ",
    "glog": "E0704 12:00:01.123000 4242 torch/distributed/elastic/api.py:732] ",
    "journald": "Jul 04 12:00:01 gpu7 python[4242]: ",
    "kubectl": "2025-07-04T12:00:01.123456789Z ",
    "compose": "trainer-1  | ",
    "quote": "> ",
}
PROSE = (
    "Hi, I get this on 2 GPUs but never on one. What is wrong with my setup?",
    "多卡训练时报错，单卡正常，请问是什么原因？",
    "Привет! На двух видеокартах всё падает, вот журнал:",
    "```",
)
BAR = "\rMap:  40%|████      | 4/10 [00:01<00:02,  3.00 examples/s]"


def each_line(change):
    return lambda text: "\n".join(map(change, text.split("\n")))


def prefixed(prefix):
    return each_line(lambda line: prefix + line)


def hard_wrapped(width):
    return each_line(lambda line: "\n".join(re.findall(f".{{1,{width}}}", line)))


def word_wrapped(width):
    options = {"break_long_words": False, "break_on_hyphens": False}
    return each_line(lambda line: textwrap.fill(line, width, **options))


def surrounded(prose):
    return lambda text: f"{prose}\n{text}\n{prose}\n"


def boxed(text):
    """Redraw the frames as rich does."""
    frame = r'(?m)^(.*?)  File "(.*)", line (\d+), in (.*)\n\1    (.*)$'
    return re.sub(frame, r"\1│ \2:\3 in \4    │\n\1│    │\n\1│ ❱ \3 │   \5   │", text)


BY_LAUNCHERS = {
    **{name: prefixed(prefix) for name, prefix in PREFIXES.items()},
    "tee": each_line(lambda line: re.sub(r"^\[rank(\d)\]", r"[default\1]:\g<0>", line)),
    "colour": each_line(lambda line: f"\x1b[1;31m{line}\x1b[0m"),
    "progress bars": lambda text: re.sub(r"(?m)^(?=.*Traceback|[WE]\d{4} )", BAR, text),
    "interleaved": lambda text: re.sub(r"\n(?=\[rank\d\]:.*(?:File|Error))", "", text),
    "rich": boxed,
}
BY_PASTING = {
    "table bars": each_line(lambda line: f"| {line.strip()} |"),
    "no indentation": each_line(str.strip),
    "doubled newlines": lambda text: text.replace("\n", "\n\n"),
    "newlines to spaces": lambda text: text.replace("\n", " "),
    "lost newlines": lambda text: text.replace("\n", ""),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "JSON string": json.dumps,
    "JSON lines": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"})),
    "HTML": html.escape,
    **{f"hard wrap at {width}": hard_wrapped(width) for width in (47, 80, 133)},
    **{f"word wrap at {width}": word_wrapped(width) for width in (72, 100)},
}
ENCODINGS = {
    "UTF-8": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without BOM": lambda text: text.encode("utf-16-le"),
    "UTF-16 big-endian": lambda text: text.encode("utf-16-be"),
    "stray bytes": lambda text: b"\x81\x00" + text.encode().replace(b"\n", b"\xff\x00\n", 3),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def mangled(random, text):
    """Prefixes stack up, then the text is pasted between prose, then it is saved."""
    for name in random.sample(list(BY_LAUNCHERS), random.randint(0, 3)):
        text = BY_LAUNCHERS[name](text)
    pasted = random.choice(list(BY_PASTING.values()))
    text = random.choice([pasted, hard_wrapped(random.randint(60, 200))])(text)
    text = surrounded(random.choice(("", *PROSE)))(text)
    return random.choice(list(ENCODINGS.values()))(text)
