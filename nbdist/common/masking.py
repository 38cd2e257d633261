"""Find tokens, keys and passwords in text, by their name or their shape."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

MASK = "***"
_ENOUGH_TO_JUDGE = 80  # characters of a value; reading all of each would take quadratic time

# Each pattern below needs one of these, and looking for them is many times faster.
_NAME_HINTS = (
    *("pass", "pw", "secret", "auth", "cookie", "webhook", "key", "token", "_pat", "dsn"),
    *("credential", "sig", "connection"),
)
_SHAPE_HINTS = (
    *("bearer", "://", "curl", "hf_", "api_org", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "pat_"),
    *("pat-", "wandb_v1", "sk-", "xox", "pypi-", "akia", "asia", "aiza", "dapi", "eyj", "--begin"),
    *("hooks", "login", "gsk_", "nvapi-", "sshpass", "mysql"),
)
# Which of several it is, as in API_KEY_2 and HF_TOKEN_WRITE.
_VARIANT = r"(?:_?\d+|_(?:prod|production|staging|dev|test|base|read|write|old|backup))?"
_NAME_ENDING = re.compile(
    rf"""(?: pass(?:word|wd|phrase)? | pwd? | pat | secret | auth(?:orization)? | cookie | dsn
          | webhook(?:.?url)? | key(?:.?id)? | token | credentials? | sig(?:nature)?
          | connection.?string ) {_VARIANT} (?![\w-])""",
    re.VERBOSE | re.IGNORECASE,
)
_START_OF_WORD = re.compile(r"[\w-]*\Z")

# A name is a secret's by its last word: HF_TOKEN and --api-key, but not HF_TOKEN_PATH.
_CERTAIN_NAME = re.compile(
    rf"""(?: password | passwd | passphrase | secret | authorization | cookie | webhook(?:_url)?
          | (?:api|access|secret|private|auth|hf|hub|wandb|github|refresh|session)_?(?:key|token)
          | (?:^|_) (?:pwd|credentials?|dsn) | db_pw | connection_string | access_key_id
        ) {_VARIANT} $""",
    re.VERBOSE,
)
# In training code, most tokens belong to a tokenizer and most keys to a dictionary.
_POSSIBLE_NAME = re.compile(rf"(?:^|_)(?:token|key|pass|pw|pat|auth|sig|signature){_VARIANT}$")
_WITHIN_A_NAME = re.compile(r"(?:^|_)(?:token|key|secret|password)s?(?:_|$)")  # as in TOKEN_HF
_HARMLESS_NAME = re.compile(
    r"""(?:^|_) (?:
          (?: pad|padding|eos|bos|unk|sep|cls|mask|eot|start|stop|end|special|image|video|audio
            | next|last|first|new|per|placeholder|instance|class|initializer )_token
        | (?: text|label|prompt|input|output|target|image|answer|response|data|column|metric
            | sort|cache|dispatch|missing|unexpected|primary|public|rdzv
            | model|checkpoint|ckpt|state|split|class|reward|monitor )_key
        | (?:forward|backward|single|first|second)_pass
        ) $""",
    re.VERBOSE,
)
_HARMLESS_VALUE = re.compile(
    r"""(?i: true|false|none|null|yes|no|not|unset|missing|[01] ) | \$\{?\w+\}? | <.*> | \*+
      | [a-z_.]+[(\[] | [a-z_]+\.[a-z_.]*(?:key|token|password|secret)  # source code""",
    re.VERBOSE,
)
# Under a name that is only possibly a secret's: a measurement, a call or a parameter's name.
_OF_TRAINING = re.compile(
    r"""[-+]? (?: \d{1,6}(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?(?:[kKMB%s]|ms)? | (?i:nan|inf) )
      | [A-Za-z_][\w.]{0,30}=?[(\[].* | [\w.]+\.(?:weight|bias)""",
    re.VERBOSE,
)
_PATH = re.compile(r"[~.]{0,2}(?:/[\w.-]*){2,}")
_RANDOM = re.compile(
    r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9%+=]{12}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}"
)

_NAME = re.compile(
    r"""(?<![\w-]) (?P<flag>--?)? (?P<name>[A-Za-z_][\w-]{0,80}) (?![\w-])
        (?(flag) (?: = | [ \t]+(?![-\s]) | ['"],[ ]?(?=['"][^-]) )
        | (?: :[ ](?:str|Optional\[str\]|str[ ]\|[ ]None) [ ]=[ ]
            | \\?['"]?\]? [ \t]{0,80} (?: => | -> | [=:] ) [ \t]{0,80}
            | (?P<pair> ['"],[ ]?(?=['"]) )
            | (?P<aligned> [ \t]{0,80}[|│┃][ \t]{0,80} | [ ]\.{2,80}[ ] | [ \t]{2,80} | \t )
            | (?P<prose> [ ](?:is[ ])? ) ) )""",
    re.VERBOSE,
)
_VALUE = re.compile(
    r"""(?:[bfr]|SecretStr\()? (?: \\?" (?P<double>[^"\n]*?) \\?" | ' (?P<single>[^'\n]*) ' )
      | ['"]? (?i: (?:bearer|basic|token|digest|negotiate|api-?key)[ ]+ )?
        (?P<bare>[^\s'"=:{(\[|│┃] [^\s'"]*)""",
    re.VERBOSE,
)
_KNOWN_SHAPES = re.compile(
    r"""(?<![A-Za-z0-9]) (?:
          (?:hf|api_org|gsk|gh[pousr])_[A-Za-z0-9]{20,} | (?:github_pat|wandb_v1)_\w{20,}
        | (?:sk|glpat|xox[abprs]|pypi|nvapi)-(?=[\w-]{0,60}[A-Za-z0-9]{16})[\w-]{20,}
        | A[KS]IA[A-Z0-9]{16} | AIza[\w-]{35} | dapi[0-9a-f]{32}
        | (?<![_-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,} )
      | (?<=Bearer[ ]) [\w.~+/=-]{12,}
      | (?<=hooks\.slack\.com/services/) [\w/]+ | (?<=discord\.com/api/webhooks/) [\w/-]+
      | -----BEGIN[A-Z ]{0,20}PRIVATE[ ]KEY----- (?s:.*?) (?:-----END[A-Z ]{0,40}----- | \Z)""",
    re.VERBOSE,
)
_AFTER_A_USER = re.compile(
    r"""://[^\s/:@]*:([^\s/]+)(?=@) | ://([^\s/:@]{20,})(?=@)
      | \bcurl\b.{0,200}?[ ](?:-u|--user)[ ]['"]?[^\s:]+:([^\s'"]+)
      | \b(?:wandb|docker)[ ]login\b.{0,80}?[ ](?:-p[ ]['"]?([^\s'"$]+) | ['"]?([0-9a-f]{40}))
      | \bsshpass[ ]-p[ ]?['"]?([^\s'"$]+)
      | \bmysql(?:dump|admin)?[ ](?:[^\n;&|]{0,200}?[ ])?-p['"]?([^\s'"$]+)""",
    re.VERBOSE,
)
_HOME = re.compile(r"""(/(?:home\d?|Users)/|\\Users\\{1,2})[^\s/\\'":,;)<]+""")


class Found(NamedTuple):
    start: int
    end: int
    distinctive: bool  # it can be masked wherever else it stands, without hiding ordinary words


def may_hold_secret(text: str) -> bool:
    named = _has_any(text, _NAME_HINTS) and _NAME_ENDING.search(text) is not None
    return named or _has_any(text, _SHAPE_HINTS)


def find_secrets(text: str) -> list[Found]:
    """What is named as a secret, has the shape of a known one, or is a URL's password, in order."""
    found: list[Found] = []
    if _has_any(text, _NAME_HINTS):
        found += _named_values(text)
    if _has_any(text, _SHAPE_HINTS):
        found += _shaped_values(text)
    return sorted(found)


def mask_text(text: str) -> str:
    pieces, done = [], 0
    for start, end, _ in find_secrets(text):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def mask_environment(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: MASK if is_secret(name, value) else mask_text(value)
        for name, value in environment.items()
    }


def mask_user(text: str, user: str | None = None) -> str:
    """Replace the owner of any home folder, and `user` wherever it names a folder."""
    text = _HOME.sub(r"\1USER", text)
    if not user:
        return text
    return re.sub(rf"(/|/[\w.-]{{1,40}}[_-]){re.escape(user)}(?![\w.-])", r"\1USER", text)


def is_secret(name: str, value: str) -> bool:
    """For a variable, a flag or a key of a config file."""
    if not value or _HARMLESS_VALUE.fullmatch(value):
        return False
    if name.lower() == "pwd" and value.startswith("/"):  # the working directory
        return False
    if _is_certain(name):
        return True
    if _OF_TRAINING.fullmatch(value):
        return False
    random = _RANDOM.search(value) is not None and not _PATH.fullmatch(value)
    return _is_possible(name) or (random and _WITHIN_A_NAME.search(_words(name)) is not None)


def is_distinctive(name: str, value: str, *, explicit: bool) -> bool:
    """`explicit` is for variables, flags and config keys, whose names are never prose."""
    if len(value) < 6 or _PATH.fullmatch(value):
        return False
    mixed = re.search(r"\d", value) is not None and re.search(r"[A-Za-z]", value) is not None
    if _is_certain(name):
        return mixed or (explicit and len(value) >= 8)
    return _RANDOM.search(value) is not None or (explicit and mixed and len(value) >= 8)


def _has_any(text: str, hints: tuple[str, ...]) -> bool:
    return any(map(text.lower().__contains__, hints))


def _shaped_values(text: str) -> Iterator[Found]:
    for shaped in _KNOWN_SHAPES.finditer(text):
        yield Found(*shaped.span(), distinctive=True)
    for match in _AFTER_A_USER.finditer(text):
        group = match.lastindex or 0
        yield Found(*match.span(group), is_distinctive("password", match[group], explicit=False))


def _names(text: str) -> Iterator[re.Match[str]]:
    """The words that end as a secret's name does, each with what leads up to its value."""
    for ending in _NAME_ENDING.finditer(text):
        word = _START_OF_WORD.search(text, max(0, ending.start() - 80), ending.start())
        if word and (named := _NAME.match(text, word.start())):
            yield named


def _named_values(text: str) -> Iterator[Found]:
    done = 0
    for named in _names(text):
        name = named["name"]
        if named.start() < done or not (_is_certain(name) or _is_possible(name)):
            continue
        start, end = _value_span(text, named.end(), named.end() + _ENOUGH_TO_JUDGE)
        if not is_secret(name, text[start:end]):
            continue
        if _could_be_prose(named) and not _RANDOM.search(text[start:end]):
            continue
        start, done = _value_span(text, named.end(), len(text))
        explicit = named["flag"] == "--" or (name.isupper() and named[0].endswith("="))
        yield Found(start, done, is_distinctive(name, text[start:done], explicit=explicit))


def _could_be_prose(named: re.Match[str]) -> bool:
    """As in `Missing key: x`, `the password is wrong` and `best_token = guess`."""
    name = named["name"]
    if named["prose"] or named["pair"]:
        return True
    if named["flag"] or name.isupper() or _is_certain(name):
        return False
    is_source = named[0].endswith(" = ") and not named.string.startswith(("'", '"'), named.end())
    return is_source or bool(named["aligned"]) or "_" not in _words(name)


def _value_span(text: str, start: int, stop: int) -> tuple[int, int]:
    value = _VALUE.match(text, start, stop)
    if value is None or value.lastgroup is None:
        return start, start
    start, end = value.span(value.lastgroup)
    if value["bare"]:
        end = start + len(value["bare"].rstrip(",;)]}"))
    return start, end


@lru_cache(maxsize=4096)
def _is_certain(name: str) -> bool:
    return _CERTAIN_NAME.search(_words(name)) is not None


@lru_cache(maxsize=4096)
def _is_possible(name: str) -> bool:
    words = _words(name)
    return _POSSIBLE_NAME.search(words) is not None and not _HARMLESS_NAME.search(words)


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).lower()
