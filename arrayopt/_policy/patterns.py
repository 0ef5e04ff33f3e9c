"""Matching paths against glob patterns, in a time that does not grow with the patterns."""

import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase

_WILDCARD = re.compile(r"[*?]|\[!?+\]?+[^\]]*\]")


class Patterns:
    """Each pattern is filed under a piece of its plain text, which a matching path must hold."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns, self._by_piece = patterns, dict[str, list[int]]()
        pieces = list(map(_WILDCARD.split, patterns))
        uses = Counter(piece for own in pieces for piece in set(own))
        for i, own in enumerate(pieces):
            rarest = min(own, key=lambda piece: (not piece, uses[piece]))
            self._by_piece.setdefault(rarest, []).append(i)
        self._lengths = set(map(len, self._by_piece))

    def matching(self, path: str) -> list[int]:
        """The positions of the patterns that match, in order."""
        pieces = {path[i : i + n] for n in self._lengths for i in range(len(path) - n + 1)}
        candidates = (i for piece in pieces & self._by_piece.keys() for i in self._by_piece[piece])
        patterns = self._patterns
        return sorted(
            i for i in candidates if path == patterns[i] or fnmatchcase(path, patterns[i])
        )
