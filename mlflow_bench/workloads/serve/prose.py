"""Real text of a given length. Random tokens would route a mixture of experts, or a draft, as no text does."""

from __future__ import annotations

import random
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, cycle, islice
from pathlib import Path
from typing import Any

from mlflow_bench import Refusal
from mlflow_bench.workloads.serve.rows import TAG_WORDS, Row
from mlflow_bench.workloads.shared.models import explain
from mlflow_bench.workloads.shared.text import built_in_text

# Each is one token in the usual vocabularies.
WORDS = (
    "time year way day man thing life world school state family group country problem hand part place case week "
    "company system program question work number night point home water room area money story fact month lot right "
    "book eye job word issue side kind head house service friend power hour game line end member law car city name "
    "team minute idea body back parent face level office door health person art war history party result change"
)
# Mooncake's.
_BLOCK_TOKENS = 512
_COUNTED_WORDS = 30_000


class Prose:
    """Cuts text with the model's tokenizer, which is loaded only if it is needed."""

    def __init__(self, folder: Callable[[], Path]) -> None:
        self._folder = folder

    @cached_property
    def words(self) -> list[str]:
        """Every tag must have the same length, whichever word comes first."""
        sizes = {word: (self._count(word), self._count(f"a {word}")) for word in WORDS.split()}
        [(usual, _)] = Counter(sizes.values()).most_common(1)
        return [word for word, size in sizes.items() if size == usual]

    def counted(self) -> list[tuple[str, int]]:
        """List words with their tokens, from which a trial makes text without a tokenizer. The first is a tag's."""
        words, first = [self.words[0], *islice(self._text, _COUNTED_WORDS)], self._count("a")
        sizes = {word: self._count(f"a {word}") - first for word in set(words)}
        return [(word, sizes[word]) for word in words]

    def take(self, length: int) -> str:
        """The next text that has `length` tokens once a tag and a space are put before it."""
        tag = " ".join(self.words[:1] * TAG_WORDS)
        whole = f"{tag} {' '.join(islice(self._text, length))}"
        ends = [end for _, end in self._tokenizer.encode(whole, add_special_tokens=False).offsets]
        text = whole[: ends[min(length, len(ends)) - 1]].rstrip()
        # A word that was cut may be tokenized in another way.
        while self._count(text) > length:
            text = text[:-1].rstrip()
        if len(text) <= len(tag) + 1:
            raise Refusal(f"{length} tokens leave no room after the words that make a prompt new; ask for more")
        return text[len(tag) + 1 :] + " a" * (length - self._count(text))

    def _count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    @cached_property
    def _text(self) -> Iterator[str]:
        return cycle(word for word in " ".join(built_in_text()).split() if word.isascii())

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        folder = self._folder()
        try:
            tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
        except Exception as error:
            raise Refusal(
                f"cannot load tokenizer.json in {folder} ({explain(error)}); name another model with tokenizer"
            ) from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


class TraceText:
    """Makes the prompt of a trace's row, from `Prose.counted` and the words of a tag."""

    def __init__(self, counted: Sequence[tuple[str, int]], tag_words: Sequence[str]) -> None:
        self._words = [word for word, _ in counted]
        self._before = [0, *accumulate(size for _, size in counted)]
        self._tag_words = tag_words

    def of(self, row: Row, salt: str, own: int) -> str:
        """Under one `salt`, equal ids give equal blocks. What has no id is made from `own`, the row's own number."""
        size = _BLOCK_TOKENS
        while size > 1 and (len(row.blocks) - 1) * size >= row.tokens:  # Other traces have smaller blocks.
            size //= 2
        words: list[str] = []
        for place, start in enumerate(range(0, row.tokens, size)):
            name = row.blocks[place] if place < len(row.blocks) else f"{own}+{place}"
            words += self._block(random.Random(f"{salt}/{name}"), min(size, row.tokens - start))
        return " ".join(words)

    def _block(self, chance: random.Random, tokens: int) -> list[str]:
        before, word_tokens = self._before, self._before[1]
        tag = chance.choices(self._tag_words, k=TAG_WORDS)[: tokens // word_tokens]
        start = chance.randrange(1, len(self._words) - _BLOCK_TOKENS)
        limit = before[start] + tokens - word_tokens * len(tag)
        end = bisect(before, limit) - 1
        return [*tag, *self._words[start:end], *["a"] * (limit - before[end])]
