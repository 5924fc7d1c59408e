"""Keeps a table's padding rows as they began, though no update names them and rows come and go."""

from __future__ import annotations

from .._errors import ArgumentError


class Padding:
    """`zero_id` is the padding id of all the table's modules, if its row began as zeros. That row
    is never fetched: once evicted, expired or deleted, it would come back as random numbers.

    `stored_ids` are the other padding ids of its Embeddings, which read those rows from the table.
    So they may not expire, and the store refuses to delete them.
    """

    def __init__(self, key: str, zero_id: int | None, expires: bool) -> None:
        self.zero_id = zero_id
        self.stored_ids: set[int] = set()
        self._key, self._expires = key, expires
        self._shown_ids: set[int] = set()

    def add_module(self, padding: int | None, is_shown: bool) -> None:
        """`is_shown` says whether the module returns its padding row, as a bag does not."""
        zero_id = self.zero_id if padding == self.zero_id else None
        shown = self._shown_ids | ({padding} if is_shown and padding is not None else set())
        stored = {each for each in shown if each != zero_id}
        if stored and self._expires:
            raise ArgumentError(
                f'table "{self._key}" has a ttl, so its padding row {min(stored)} would expire: '
                "give all its modules that padding_idx from the start, and let any `weight` have "
                "zeros for it"
            )
        self.zero_id, self._shown_ids = zero_id, shown
        self.stored_ids.update(stored)
