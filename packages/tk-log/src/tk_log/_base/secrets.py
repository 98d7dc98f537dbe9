"""Keeps passwords, tokens and keys out of all that tk-log writes.

A secret is known by its name. Its value is then remembered, and masked wherever else it turns up.
"""

import functools
import json
import os
import re
import sys
from collections.abc import Sequence

MASK = "***"

_SERVICE = "_hf|huggingface|_aws|_s3|azure|github|wandb|comet|openai|anthropic|smtp|_db"
_NAME = re.compile(
    r"(pass(word|wd|phrase)s?\d*|._pwd|secrets?|credentials?|_auth|authorization|bearer|_cookie"
    r"|webhook(_url)?|connection_string|(api|access|secret|private|account|auth|license|storage"
    r"|subscription|signing|encryption|app|client)_?keys?(_id)?"
    rf"|({_SERVICE})_?(keys?|pass|pat)|(key|token|secret|password)_?({_SERVICE}))$"
)
# Any other "token" counts as a secret, since services are too many to list.
_TOKENIZERS = re.compile(
    r"_(pad|padding|bos|eos|eod|eot|unk|sep|cls|class|mask|start|end|stop|blank|special|image"
    r"|video|audio|text|sos|begin|unknown|separator|delimiter|placeholder|instance|initializer"
    r"|register|prefix|suffix|first|last|next|new|per|max|min|num|n|think|middle|lang"
    r"|language|task|trigger|target|query|prompt|pool|pooling|readout|drop)_?token$"
)
_NOT_A_SECRET = re.compile(r"|true|false|none|null|\*\*\*", re.IGNORECASE)
_NOT_A_TOKEN = re.compile(r"[\d.e+-]+|<.*>|\[.*\]")  # A number, or a special token of a vocabulary.
_ASSIGNMENT = re.compile(  # name=, 'name': and --name, each with its quoted or bare value
    r"""(?<![\w.-])(?=(--[\w.-]++ (?!--)|[\w.-]++(?:=|["']: ?|:))"""
    r"""(?:"([^"]{1,2000})"|'([^']{1,2000})'|([^\s"'&,;(){}\[\]]{1,2000})))"""
)
_IN_URL = re.compile(  # A secret key may contain slashes. Digits before a slash are a port.
    r"(\w://?)[^\s/:@]*:(?![0-9]+/)[^\s@]{1,2000}(?=@)"
    r"|(https?://)[\w-]{20,2000}(?=@)"
    r"|([?&](?:X-Amz-|X-Goog-)?(?:Signature|sig)=)[^\s&']*",
    re.IGNORECASE,
)
_MIN_LENGTH = 6  # A shorter value would also match harmless text.

_known: list[str] = []  # The longest first, since one may contain another.


def is_secret(name: str, value: object) -> bool:
    """Tell whether a value is a secret, going by its name or dotted path."""
    if not (kind := _kind(name)) or not isinstance(value, str | int):
        return False
    is_harmless = kind == "token" and _NOT_A_TOKEN.fullmatch(str(value))
    return not (is_harmless or _NOT_A_SECRET.fullmatch(str(value)))


@functools.lru_cache(1024)
def _kind(name: str) -> str | None:
    words = "_" + re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()
    if words.endswith("token"):
        return None if _TOKENIZERS.search(words) else "token"
    return "other" if _NAME.search(words) else None


def remember(secret: str) -> str:
    """Have a value masked from now on, also where it is escaped. Return the mask."""
    if len(secret) >= _MIN_LENGTH and secret not in _known:
        forms = {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1]}
        _known[:] = sorted({*_known, *forms}, key=len, reverse=True)
    return MASK


def remember_own() -> None:
    """Remember the secrets in this process's arguments and environment variables."""
    mask_arguments(sys.argv)
    for name, value in os.environ.items():
        if is_secret(name, value):
            remember(value)


def mask_known(text: str) -> str:
    for secret in _known:
        text = text.replace(secret, MASK)
    return text


def mask(text: str) -> str:
    """Mask the known secrets in a text, those in URLs, and those that follow their names."""
    text, done = _IN_URL.sub(rf"\1\2\3{MASK}", mask_known(text)), 0
    pieces: list[str] = []
    for found in _ASSIGNMENT.finditer(text):
        start, end = found.span(found.lastindex or 0)
        if start >= done and is_secret(found[1], text[start:end]):
            pieces += text[done:start], MASK
            done = end
    return "".join(pieces) + text[done:]


def mask_arguments(arguments: Sequence[str]) -> list[str]:
    """Mask `--name value`, `--name=value` and Hydra's `a.name=value`."""
    masked = list(arguments)
    for index, argument in enumerate(arguments):
        name, equals, value = argument.partition("=")
        if equals and is_secret(name, value):
            masked[index] = f"{name}={remember(value)}"
        elif not equals and name.startswith("-"):
            value = "".join(arguments[index + 1 : index + 2])
            if not value.startswith("--") and is_secret(name, value):
                masked[index + 1] = remember(value)
    return list(map(mask, masked))
