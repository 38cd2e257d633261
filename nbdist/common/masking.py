"""Hide tokens, keys and passwords in text that may be shared."""

import re
from collections.abc import Mapping
from functools import lru_cache

MASK = "***"
_ENOUGH_TO_JUDGE = 80  # characters of a value; reading all of each would take quadratic time

# A name is a secret's by its last word: HF_TOKEN and --api-key, but not HF_TOKEN_PATH.
_SECRET_NAME = re.compile(
    r"""(?: password | passwd | passphrase | secret | authorization | cookie | webhook(?:_url)?
          | (?:api|access|secret|private|auth)_?(?:key|token)
          | (?:^|_) (?:token|key|pass|pat|auth|credentials?|dsn|sig|signature)
          | connection_string | access_key_id | _pwd
        ) (?:_?\d+)? $""",
    re.VERBOSE,
)
# In training code, most tokens belong to a tokenizer and most keys to a dictionary.
_HARMLESS_NAME = re.compile(
    r"""(?:^|_) (?:
          (?: pad|padding|eos|bos|unk|sep|cls|mask|eot|start|stop|end|special|image|video|audio
            | next|last|first|new|per|placeholder|instance|class|initializer )_token
        | (?: text|label|prompt|input|output|target|image|answer|response|data|column|metric
            | sort|cache|dispatch|missing|unexpected|primary|public|rdzv )_key
        | (?:forward|backward|single|first|second)_pass
        ) $""",
    re.VERBOSE,
)
_HARMLESS_VALUE = re.compile(r"(?i)true|false|none|null|yes|no|[01]|\$\{?\w+\}?|<.*>|\*+")
_AMBIGUOUS_NAMES = frozenset({"key", "token", "pass", "auth", "sig", "signature"})

_NAME = re.compile(
    r"""(?<![\w-]) (?P<flag>--)? (?P<name>[A-Za-z_][\w-]{0,80})
        (?(flag) (?: = | [ \t]+(?!-) | ['"],[ ]?(?=['"][^-]) ) | \\?['"]?\]? [ ]? [=:] [ ]? )""",
    re.VERBOSE,
)
_VALUE = re.compile(
    r"""\\?" (?P<double>[^"\n]*?) \\?" | ' (?P<single>[^'\n]*) '
      | ['"]? (?:(?:Bearer|Basic|Token)[ ])? (?P<bare>[^\s'"=:{(\[] [^\s'"]*)""",
    re.VERBOSE,
)
_KNOWN_SHAPES = re.compile(
    r"""(?<![A-Za-z0-9]) (?:
          (?:hf|api_org|gh[pousr])_[A-Za-z0-9]{20,} | (?:github_pat|wandb_v1)_\w{20,}
        | (?:sk|glpat|xox[abprs]|pypi)-(?=[\w-]{0,60}[A-Za-z0-9]{16})[\w-]{20,}
        | A[KS]IA[A-Z0-9]{16} | AIza[\w-]{35} | dapi[0-9a-f]{32}
        | (?<![_-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,} )
      | (?<=Bearer[ ]) [\w.~+/=-]{12,}
      | -----BEGIN[A-Z ]{0,20}PRIVATE[ ]KEY----- (?s:.*?) (?:-----END[A-Z ]{0,40}----- | \Z)""",
    re.VERBOSE,
)
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)[^\s/]+(?=@)|(://)[^\s/:@]{20,}(?=@)")
_HOME = re.compile(r"""(/(?:home\d?|Users)/|\\Users\\{1,2})[^\s/\\'":,;)<]+""")


def mask_text(text: str) -> str:
    """Mask what is named as a secret, has the shape of a known one, or is a URL's password."""
    text = _KNOWN_SHAPES.sub(MASK, text)
    text = _URL_PASSWORD.sub(lambda match: (match[1] or match[2]) + MASK, text)
    return _mask_named_values(text)


def mask_environment(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: MASK if _is_secret(name, value, explicit=True) else mask_text(value)
        for name, value in environment.items()
    }


def mask_user(text: str, user: str | None = None) -> str:
    """Replace the owner of any home folder, and `user` wherever it names a folder."""
    text = _HOME.sub(r"\1USER", text)
    if not user:
        return text
    return re.sub(rf"(/|/[\w.-]{{1,40}}[_-]){re.escape(user)}(?![\w.-])", r"\1USER", text)


def _mask_named_values(text: str) -> str:
    pieces, done = [], 0
    for named in _NAME.finditer(text):
        if named.start() < done or not _names_a_secret(named["name"]):
            continue
        start, end = _value_span(text, named.end(), named.end() + _ENOUGH_TO_JUDGE)
        explicit = bool(named["flag"]) or named["name"].isupper()
        if _is_secret(named["name"], text[start:end], explicit=explicit):
            start, end = _value_span(text, named.end(), len(text))
            pieces += [text[done:start], MASK]
            done = end
    return "".join([*pieces, text[done:]])


def _value_span(text: str, start: int, stop: int) -> tuple[int, int]:
    value = _VALUE.match(text, start, stop)
    if value is None or value.lastgroup is None:
        return start, start
    start, end = value.span(value.lastgroup)
    return start, start + len(value["bare"].rstrip(",;)]}")) if value["bare"] else end


@lru_cache(maxsize=1024)
def _names_a_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def _is_secret(name: str, value: str, *, explicit: bool) -> bool:
    """Outside a flag or a variable, a bare `key:` is prose unless its value looks random."""
    if not value or not _names_a_secret(name) or _HARMLESS_VALUE.fullmatch(value):
        return False
    if explicit or name.lower() not in _AMBIGUOUS_NAMES:
        return True
    return re.search(r"[A-Za-z0-9%+=]{12}", value) is not None and not value.isalpha()
