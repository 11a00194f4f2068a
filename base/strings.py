"""String literals as MLIR writes them."""

from __future__ import annotations

import re
from typing import Final

_NEEDS_ESCAPE: Final = re.compile('["\\\\\x00-\x1f\x7f\x85\u2028\u2029\udc80-\udcff]')


def quote(text: str) -> str:
    def escape(match: re.Match[str]) -> str:
        if match[0] in '"\\':
            return "\\" + match[0]
        return "".join(f"\\{byte:02X}" for byte in match[0].encode(errors="surrogateescape"))

    return f'"{_NEEDS_ESCAPE.sub(escape, text)}"'


def writable(name: str) -> str:
    """`name` without the bytes that are not UTF-8, which protobuf reads but refuses to write."""
    return name if name.isascii() else name.encode(errors="replace").decode()
