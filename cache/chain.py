"""A sequence's tokens, with a name for each of its prefixes."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable
from hashlib import sha256

from .layout import BLOCK_TOKENS

_FORMAT = b"treadle pages 1"


def root_digest(model_identity: str, salt: str = "") -> bytes:
    """The name of the empty prefix. Chains with different roots share nothing."""
    parts = (sha256(text.encode(errors="surrogatepass")) for text in (model_identity, salt))
    return sha256(_FORMAT + b"".join(part.digest() for part in parts)).digest()


class TokenChain:
    """Tokens only ever get appended, so a digest, once made, holds for good."""

    def __init__(self, root: bytes, tokens: Iterable[int]) -> None:
        self.tokens = array("i", tokens)
        self._digests = [root]

    def __len__(self) -> int:
        return len(self.tokens)

    def digest(self, position: int) -> bytes:
        """The name of the first `position` tokens, which must be whole blocks."""
        blocks, rest = divmod(position, BLOCK_TOKENS)
        assert rest == 0
        assert position <= len(self.tokens)
        digests = self._digests
        while len(digests) <= blocks:
            end = len(digests) * BLOCK_TOKENS
            block = self.tokens[end - BLOCK_TOKENS : end].tobytes()
            digests.append(sha256(digests[-1] + block).digest())
        return digests[blocks]

    def shared_length(self, other: "TokenChain") -> int:
        """How many leading tokens the two have in common, in whole blocks."""
        ends = range(BLOCK_TOKENS, min(len(self), len(other)) + 1, BLOCK_TOKENS)
        blocks = bisect_left(ends, True, key=lambda end: self.digest(end) != other.digest(end))
        return blocks * BLOCK_TOKENS
