"""A batch's token ids, and the fast paths' cache of prompts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from oxe_loader.processors.collation import PADDING, Collator
from oxe_loader.processors.edits import NoFastPath

CACHED_PROMPTS = 32768  # about 15 MB


class PromptCache:
    """Each text's ids. Those of a batch that are new are made into prompts, and tokenised together."""

    def __init__(self, tokenize: Callable[[list[str]], Sequence[Sequence[int]]]) -> None:
        self._tokenize = tokenize
        self._ids: dict[str, np.ndarray] = {}

    def __call__(self, texts: Sequence[str]) -> list[np.ndarray]:
        if len(self._ids) + len(texts) > CACHED_PROMPTS:
            self._ids = {}
        ids = self._ids  # another thread may put a new dict in its place
        if new := [text for text in dict.fromkeys(texts) if text not in ids]:
            ids.update(zip(new, (np.array(row, np.int32) for row in self._tokenize(new)), strict=True))
        return [ids[text] for text in texts]


def tokenize(tokenizer: Any, texts: list[str], add_special_tokens: bool = True) -> list[list[int]]:
    if not getattr(tokenizer, "is_fast", False):
        raise NoFastPath("its tokenizer is not a fast one")
    tokenizer("a")  # takes an earlier call's truncation and padding off the backend, which alone is twice as quick
    backend = tokenizer.backend_tokenizer
    encode = getattr(backend, "encode_batch_fast", backend.encode_batch)  # since tokenizers 0.20; it keeps no offsets
    return [one.ids for one in encode(texts, add_special_tokens=add_special_tokens)]


class TokenRows:
    """Sequences of different lengths, end to end in one int64 array per key, so that a step takes the whole batch."""

    def __init__(self, values: dict[str, np.ndarray], lengths: Sequence[int]) -> None:
        self.values, self.lengths = values, list(lengths)
        self.starts = [0, *accumulate(self.lengths)]

    @classmethod
    def of(cls, **rows: Sequence[Any]) -> TokenRows:
        values = {key: np.concatenate(own, dtype=np.int64, casting="unsafe") for key, own in rows.items()}
        return cls(values, [len(row) for row in rows["input_ids"]])

    def row(self, number: int) -> dict[str, torch.Tensor]:
        span = slice(self.starts[number], self.starts[number + 1])
        return {key: torch.from_numpy(values[span]) for key, values in self.values.items()}

    def count(self, chosen: np.ndarray) -> np.ndarray:
        """How many of each row's tokens are chosen."""
        return np.diff(np.searchsorted(np.flatnonzero(chosen), self.starts))

    def select(self, chosen: np.ndarray) -> TokenRows:
        return TokenRows({key: values[chosen] for key, values in self.values.items()}, self.count(chosen).tolist())

    def is_last(self, counts: Sequence[int]) -> np.ndarray:
        """True at the last `counts` tokens of each row."""
        ends = [
            (max(length - count, 0), min(count, length)) for length, count in zip(self.lengths, counts, strict=True)
        ]
        return np.repeat([False, True] * len(ends), np.ravel(ends))

    def extend(self, added: Mapping[str, Any], counts: Sequence[int]) -> TokenRows:
        """Each row gets `counts` more tokens. `added` has them end to end, or one value; other keys get 0."""
        longer = TokenRows({}, [length + count for length, count in zip(self.lengths, counts, strict=True)])
        is_new = longer.is_last(counts)
        for key, values in self.values.items():
            longer.values[key] = joined = np.empty(len(is_new), np.int64)
            joined[~is_new], joined[is_new] = values, added.get(key, 0)
        return longer

    def expand_images(self, image_id: int, images: int, tokens_per_image: int) -> TokenRows | None:
        """Repeats each image's token. None unless each row has one per image, as when an instruction holds its text."""
        is_image = self.values["input_ids"] == image_id
        if (self.count(is_image) != images).any():
            return None
        repeats, added = np.where(is_image, tokens_per_image, 1), images * (tokens_per_image - 1)
        expanded = {key: np.repeat(values, repeats) for key, values in self.values.items()}
        return TokenRows(expanded, [length + added for length in self.lengths])

    def padded(self, collator: Collator) -> dict[str, torch.Tensor]:
        """What the collator makes of the rows."""
        is_token = np.arange(max(self.lengths)) < np.array(self.lengths)[:, None]
        is_token = is_token if collator.padding_side == "right" else is_token[:, ::-1]
        batch = {key: np.full(is_token.shape, PADDING.get(key, collator.pad_token_id), np.int64) for key in self.values}
        for key, values in self.values.items():
            batch[key][is_token] = values
        return {key: torch.from_numpy(values) for key, values in batch.items()}
