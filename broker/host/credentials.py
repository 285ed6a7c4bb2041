"""Recognises credentials by their names and their forms, to keep them out of listings.

It needs only the standard library, and the runner of an Executor's call loads it by its path.
"""

import re

_LONGEST_CHECKED = 4000

# Names are matched as lower-case words with a space between them.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_OF_A_CREDENTIAL = (
    "api|access|account|admin|anthropic|app|auth|aws|azure|client|comet|consumer|decrypt(ion)?|"
    "deploy|encrypt(ion)?|gcp|gemini|gh|git(hub|lab)|google|hf|hmac|hub|licen[cs]e|master|openai|"
    "priv(ate)?|refresh|service|session|shared|sign(ing)?|ssh|ssl|storage|subscription|tls|wandb"
)
_SECRET_NAME = re.compile(
    r"pass ?(word|wd|phrase|code)|secret(?!ar|ion)|credential|authori[sz]ation|"
    r"\b(pwd?|pswd?|psk|creds?|o?auth|bearer|cookies?|jwt|pat|t?otp|sas|netrc|mnemonic|webhook)\b|"
    r"\b(db|pg|ssh|smtp|user|admin|root|redis|proxy|mysql) ?(pass|pwd?)\b|"
    r"^(pass|pin|login)$|"
    rf"\b({_OF_A_CREDENTIAL}) ?(key|token)s?\b|\bsession ?id\b"
)
# Text under such a name is a credential, unless the name is about language models or training.
_LIKELY_NAME = re.compile(r"token\b|\b(pass|sig|signature)$")
_HARMLESS_NAME = re.compile(
    r"\b(bos|eos|eot|pad|unk|sep|cls|mask|stop|start|end|special|image|placeholder|per|next|first|"
    r"last|forward|backward) ?(token|pass)\b|"
    r"\btoken (ids?|type|pattern|level|pooling|mixer|mixing|budget|limit|count|length)\b"
)
# Most keys name a column or an order, so the value must look random too.
_POSSIBLE_NAME = re.compile(r"(keys?|tokens)\b|^(wandb|openai)$")
_RANDOM = re.compile(r"(?=[a-z]*[0-9])(?=[0-9]*[a-z])[a-z0-9]{12}", re.IGNORECASE)
_ABOUT_A_SECRET = re.compile(r" (file|path|dir|type|method|mode|name|env|length)$")

_SECRET_TEXT = re.compile(
    # These are the login in an address, with and without a scheme. A Path merges its slashes.
    r"://(?!git@)[^\s/@]*@|://?[^\s/:@]*:(?![0-9]+/)\S*@|"
    r"(?<!\S)[\w.-]+:[^\s/@]+@(?!sha256:)[\w(]|"
    r"(?<!\S)(-u|--user)[ =]?\S+:\S|\b(mysql\w*|sshpass)\b.* -p ?\S|"
    r"\b[Bb]earer \S{6}|\bBasic (?=[A-Za-z]*[0-9+/=])[A-Za-z0-9+/=]{8}|PRIVATE KEY|"
    r"hooks\.slack\.com/|/api/webhooks/|webhook\.office\.com/|/bot[0-9]+:|[?&](key|code)=|"
    # Services give their tokens these prefixes.
    r"(?<![A-Za-z0-9])((hf|gh[pousr]|gsk|npm|r8|[sr]k_(live|test))_[A-Za-z0-9]{16}|"
    r"(sk-|github_pat_|glpat-|xox[a-z]-|pypi-|AIza|ya29\.|wandb_v1_|nvapi-)[\w-]{16}|"
    r"A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w-]+\.)"
)
_BASE64 = re.compile(r"[A-Za-z0-9+/]{32,}={0,2}")
# These find `name=value`, `"name": "value"` and `--name value`, also inside another's value.
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)["']?\s*[=:]\s*["']?(?=([^\s"'&;,]+))""")
_FLAG = re.compile(r"(?<!\S)--?([\w.-]+)\s+(?=([^\s-]\S*))")


def is_secret(name: str, value: object) -> bool:
    """Tells whether a plain value or a list of them is a credential, or has one in it."""
    if value is None or isinstance(value, bool | float):
        return _has_secret(name)
    if isinstance(value, list | tuple):
        # A named tuple names its items, and a command's words name the ones that follow them.
        names = getattr(value, "_fields", [name] * len(value))
        is_header = len(value) == 2 and is_secret_name(str(value[0]))
        return (
            is_header
            or is_secret_name(name)
            or any(map(is_secret, names, value))
            or _has_secret(" ".join(map(str, value)))
        )
    text = str(value)[:_LONGEST_CHECKED]
    return _is_named_as_secret(name, text) or _has_secret(name) or _has_secret(text)


def is_secret_name(name: str) -> bool:
    """Tells whether everything under this name is a credential."""
    words = _words(name)
    return bool(_SECRET_NAME.search(words)) and not _ABOUT_A_SECRET.search(words)


def _words(name: str) -> str:
    return " ".join(_WORD.findall(name[:_LONGEST_CHECKED])).lower()


def _is_named_as_secret(name: str, text: str) -> bool:
    words = _words(name)
    if is_secret_name(name) or words == "token":
        return True
    if _ABOUT_A_SECRET.search(words) or re.fullmatch(r"[-+.e0-9]{1,9}", text):
        return False
    if _LIKELY_NAME.search(words) and not _HARMLESS_NAME.search(words):
        return True
    return bool(_POSSIBLE_NAME.search(words) and _RANDOM.search(text.replace("-", "")))


def _has_secret(text: str) -> bool:
    text = text[:_LONGEST_CHECKED]
    if _SECRET_TEXT.search(text):
        return True
    # Random base64 has as many capitals as small letters, unlike a path or the name of a class.
    fewer = min(sum(map(str.isupper, text)), sum(map(str.islower, text)))
    if _BASE64.fullmatch(text) and fewer >= len(text) // 4:
        return True
    pairs = [*_ASSIGNMENT.findall(text), *_FLAG.findall(text)]
    return any(_is_named_as_secret(name, value) for name, value in pairs)
