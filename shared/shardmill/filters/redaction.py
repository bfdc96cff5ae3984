"""Puts reserved example values in the place of e-mail addresses and public IP addresses.

Every address of a kind gets the same value, so nothing can be worked back from it, and a text that quotes a
held-out text still matches it once both are redacted. A text may be JSON or code, so escapes stay whole.
"""

import ipaddress
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from shardmill.base.patterns import lazy_pattern
from shardmill.sources.passages import Passage

# Raise this when the same text is redacted differently.
REDACTION_VERSION = 1
USER, DOMAIN, IPV4, IPV6 = "email", "example.com", "192.0.2.1", "2001:db8::1"  # RFC 2606, 5737 and 3849
EXAMPLES = {"email": (f"{USER}@{DOMAIN}", f"{USER}%40{DOMAIN}"), "ip": (IPV4, IPV6)}
Found = Iterator[tuple[int, int, str]]  # start, stop, and what to put there

# Scripts without spaces are left out, since an address in such a text touches the words around it.
_LETTER = r"(?:[a-zA-ZÀ-ÖØ-öø-ɏͰ-ӿ]|\\+u0(?:0[c-fC-F]|[1-4][0-9a-fA-F])[0-9a-fA-F])"
_ALNUM = rf"(?:{_LETTER}|[0-9])"
_ESCAPE = r"\\(?:[nrt]|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2})|%[0-9][0-9A-F]"
_HOST = rf"((?:(?:{_ALNUM}|-){{1,63}}\.){{1,8}}(?:xn--[a-z0-9-]{{2,30}}|{_LETTER}{{2,24}}))"
_AT_HOST = {sign: lazy_pattern(sign + _HOST) for sign in ("@", "%40")}
_USER = lazy_pattern(rf"({_ALNUM}(?:{_ALNUM}|[_+-]|\.(?!\.)|(?<=[a-zA-Z])'(?=[a-zA-Z]))*)|{_ESCAPE}")
_LONGEST_USER = 128
# As in `icon@2x.png`, `react@18.2.0-rc.next`, `getty@tty1.service` and `x@self.weight`.
_NO_HOST = lazy_pattern(r"\d+\.\d+\..*|self\..*|.*\.(?:png|jpe?g|gif|svg|webp|avif|js|css|service|transpose)")

_STARTS = r"(?:(?<![0-9A-Za-z])|(?<=\\[nrt])|(?<=%[23][0-9A-F])|(?<=\\u[0-9a-f]{4}))"
_HAS_IPV4, _HAS_IPV6 = lazy_pattern(r"\.[0-9]{1,3}\.[0-9]{1,3}\.[0-9]"), lazy_pattern(r":[0-9a-fA-F]{1,4}:")
_IPV4 = lazy_pattern(rf"{_STARTS}(?<![0-9]\.)[0-9]{{1,3}}(?:\.[0-9]{{1,3}}){{3}}(?![0-9A-Za-z]|\.[0-9])")
_IPV6 = lazy_pattern(rf"{_STARTS}[23][0-9a-fA-F]{{3}}(?:::?[0-9a-fA-F]{{1,4}}){{2,7}}(?:::)?(?![0-9A-Za-z])")
_VERSION_BEFORE = lazy_pattern(
    r"(?:(?i:versi[oó]n[es]?|\b(?:v|ver|rev|revision|release|build|firmware|kernel|patch|sections?|clause|oid)|§|版本)"
    r"(?: is| number)?[\s\\\"'`:=(>.*]{0,8}|[A-Z][a-z]+/|[a-z0-9] ?[=>~<]=)\Z"
)
_NETWORK_WORD = lazy_pattern(
    r"(?i)(?<![a-z])(?:ip(?:v4|s)?|addr\w*|host\w*|\w*server|client|dns|ping\w*|gateway|proxy|connect\w*|ssh"
    r"|log(?:ged )?in)(?![a-z])|(?://|@)\Z"
)
# An address of parts below this is one in 27,000, and most versions and section numbers look so.
_SMALL, _RESOLVERS = 20, ("8.8.8.8", "8.8.4.4", "9.9.9.9", "1.1.1.1")
_CONTEXT = 32  # characters before a number that may say what it is


def _emails(text: str, key: str) -> Found:
    for sign, pattern in _AT_HOST.items():
        done = 0
        for host in pattern.finditer(text) if sign in text else ():
            users = list(_USER.finditer(text, max(done, host.start() - _LONGEST_USER), host.start()))
            user, done = users[-1] if users else None, host.end()
            is_address = user and user[1] and user.end() == host.start() and user[1] != "git"
            if user and is_address and not _NO_HOST.fullmatch(host[1]):
                yield user.start(), host.end(), USER + sign + DOMAIN


def _ips(text: str, key: str) -> Found:
    for found in _IPV4.finditer(text) if _HAS_IPV4.search(text) else ():
        before = text[max(0, found.start() - _CONTEXT) : found.start()] or key
        if _is_public(found[0]) and not _is_version(found[0], before):
            yield *found.span(), IPV4
    for found in _IPV6.finditer(text) if _HAS_IPV6.search(text) else ():
        if _is_public(found[0]):
            yield *found.span(), IPV6


def _is_public(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return address.is_global and not address.is_multicast


def _is_version(number: str, before: str) -> bool:
    if number.endswith(".0.0"):  # as an address it would name a network, and nobody's machine
        return True
    if _VERSION_BEFORE.search(before):
        return not (before.endswith("==") and _NETWORK_WORD.search(before.rstrip("=<>~ ").split()[-1]))
    is_small = max(map(int, number.split("."))) < _SMALL and number not in _RESOLVERS
    return is_small and not _NETWORK_WORD.search(before)


_FINDERS: dict[str, Callable[[str, str], Found]] = {"email": _emails, "ip": _ips}


def redacted(value: Any, kinds: Collection[str], counts: Counter[str] | None = None, key: str = "") -> Any:
    """A text, or a record with all its strings and keys. `counts` gains the addresses, by kind."""
    if not kinds:
        return value
    if isinstance(value, str):
        return _text(value, kinds, Counter() if counts is None else counts, key)
    if isinstance(value, dict):
        record: dict[Any, Any] = {}
        for name, item in value.items():
            new = redacted(name, kinds, counts) if isinstance(name, str) else name
            new = f"{new}-{len(record) + 1}" if new in record else new
            record[new] = redacted(item, kinds, counts, str(name))
        return record
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.kind in "OU"):
        return [redacted(item, kinds, counts, key) for item in value]
    return value


def _text(original: str, kinds: Collection[str], counts: Counter[str], key: str) -> str:
    text = original
    for kind in sorted(kinds):
        parts, done = [], 0
        for start, stop, example in sorted(_FINDERS[kind](text, key)):
            if start >= done and text[start:stop] != example:
                parts += [text[done:start], example]
                counts[kind] += 1
                done = stop
        if parts:
            text = "".join([*parts, text[done:]])
    return original.with_text(text) if isinstance(original, Passage) and text is not original else text
