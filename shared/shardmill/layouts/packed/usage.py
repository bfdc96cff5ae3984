"""Counts what a `packed` set's shards take of each lane."""

from collections.abc import Mapping

import numpy as np

from shardmill.base.models import Model
from shardmill.lanes.account import OpenAccount
from shardmill.lanes.lane import Lane


class LaneState(Model):
    """Where training shards have got to in a lane. The index keeps it among the set's details."""

    epochs: float
    epoch: int  # the one under way, from 0
    documents_in_epoch: int
    effort: dict[str, int]


class LaneUsage:
    def __init__(self, lane: Lane, effort_bands: Mapping[str, int]) -> None:
        self.lane, self._bands = lane, effort_bands
        self.account = OpenAccount()  # what to add to the lane's
        self.written = 0  # tokens
        self._training = self._validation = 0  # documents that were begun, repeats included
        self._uncut = 0  # their tokens, before any cut
        self._epoch = self._in_epoch = 0
        self._effort = np.zeros(len(effort_bands), np.int64)

    def add_validation(self, items: np.ndarray) -> None:
        self._validation += len(self._add(items))

    def add_training(self, items: np.ndarray) -> None:
        self._training += len(begun := self._add(items))
        if self._bands:
            bands = np.searchsorted(list(self._bands.values()), items["reasoning"][begun], "right") - 1
            self._effort += np.bincount(bands, minlength=len(self._bands))
        epochs = items["epoch"][begun]
        if (epoch := int(epochs.max(initial=0))) > self._epoch:
            self._epoch, self._in_epoch = epoch, 0
        self._in_epoch += int(np.count_nonzero(epochs == self._epoch))

    def _add(self, items: np.ndarray) -> np.ndarray:
        """Returns the positions of the items that begin a document."""
        begun = np.flatnonzero(items["offset"] == 0)
        lengths = items["whole"][begun]
        self._uncut += int(lengths.sum())
        self.written += int(items["length"].sum())
        self.account.repeat(lengths[items["repeat"][begun]])
        return begun

    def close(self) -> LaneState:
        """Counts what no shard took as dropped or cut."""
        selected, account = self.lane.account, self.account
        # Of all that was read, which is more than the queue has seen if validation documents lie far in.
        passes = self._training * self.lane.fraction_read() / max(selected.documents - self._validation, 1)
        documents = selected.documents + account.documents - self._training - self._validation
        account.drop_counted(documents, selected.tokens + account.tokens - self._uncut, "not_needed")
        cause = "longer_than_row" if self.lane.kind == "chat" else "end_of_set"
        account.cut[cause] += self._uncut - self.written
        return LaneState(
            epochs=round(float(passes), 6),
            epoch=self._epoch,
            documents_in_epoch=self._in_epoch,
            effort=dict(zip(self._bands, self._effort.tolist(), strict=True)),
        )
