"""Batches as transformers' causal models take them. This needs torch, and is imported on use."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from shardmill.base.errors import ShardmillError
from shardmill.reader.attention import IGNORED, TENSORS, flattened, guard
from shardmill.reader.loaders import loader_worker

NO_PASS = -1


class ModelInputs(dict[str, Any]):
    """A model's keyword arguments."""

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        tensors = {key: value for key, value in self.items() if isinstance(value, torch.Tensor)}
        return type(self)(self | {k: v.to(device, non_blocking=non_blocking) for k, v in tensors.items()})


class TrainerInputs(UserDict[str, Any]):
    """The same for `Trainer`, which would take `position_ids` out of a dict for a model that does not name them."""

    to = ModelInputs.to


class TransformersBatches(torch.utils.data.IterableDataset):
    """transformers keeps documents apart by `position_ids`, but only with no `attention_mask` and no cache."""

    def __init__(self, batches: Any, flatten: bool, model: Any) -> None:
        self._batches, self._flatten, self._unpacks = batches, flatten, model is not None
        self._single = batches._phase.global_size == 1
        self._pass = torch.tensor(NO_PASS).share_memory_()  # so that persistent workers see it
        guard(model, flatten, self._unpacks)

    def __len__(self) -> int:
        if not self._batches._epochs:
            raise TypeError("These batches never end. Pass `epochs` to `batches`.")
        return self._batches._length

    def __bool__(self) -> bool:
        return True  # or `__len__` would be asked

    def set_epoch(self, number: int) -> None:
        """`Trainer` and accelerate call it before each pass. The first starts anew, and later ones go on."""
        self._pass.fill_(number)
        if not number and not self._batches._validating:
            guard(None, self._flatten, self._unpacks)

    def __iter__(self) -> Iterator[ModelInputs]:
        # Each evaluation reads the whole of a validation split.
        batches = copy.copy(self._batches) if self._batches._validating else self._batches
        if self._pass != NO_PASS and not batches._validating:
            batches._begin_pass(int(self._pass))
        # A loader forms each batch from one worker's rows. They are the right rows only if one worker reads them all.
        alone = self._single and bool(self._pass != NO_PASS)
        if alone and (loader_worker() or [0])[0]:
            return iter(())
        kind, flatten = (TrainerInputs, False) if alone else (ModelInputs, self._flatten)
        return _Iterator(batches, lambda: kind(self._inputs(batches._next(False, alone), flatten)))

    def collate(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """`Trainer`'s `data_collator`. Its own would add an `attention_mask`, and it turns the cache off itself."""
        if not self._single:
            raise ShardmillError(
                "Trainer forms the batches and divides them among its processes. Give it `batches(1)`, with no "
                "`rank` or `world_size`, and set `per_device_train_batch_size`."
            )
        rows = {key: torch.cat([each[key] for each in examples]) for key in TENSORS}
        # Under `Trainer` they come plain, and the model's guard joins them once each process has its own.
        return flattened(rows) if "cu_seq_lens_q" in examples[0] else rows

    def _inputs(self, batch: Mapping[str, np.ndarray], flatten: bool) -> dict[str, Any]:
        ids, positions = batch["input_ids"], batch["position_ids"]
        # The model shifts the labels, so a document's first would be predicted from the document before it.
        labels = np.where(batch["loss_mask"] & (positions > 0), ids, IGNORED)
        # The last token is only a label, and a model of `seq_len` positions has none for it.
        if self._batches._shift:
            positions[:, -1] = np.minimum(positions[:, -1], max(1, ids.shape[1] - 2))
        inputs = dict(zip(TENSORS, map(torch.from_numpy, (ids, labels, positions)), strict=True))
        return (flattened(inputs) if flatten else inputs) | {"use_cache": False}


class _Iterator:
    """It has the state of its batches, which is what a StatefulDataLoader saves."""

    def __init__(self, batches: Any, take: Callable[[], Any]) -> None:
        self._take, self.state_dict, self.load_state_dict = take, batches.state_dict, batches.load_state_dict

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._take()
