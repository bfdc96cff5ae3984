"""Sees to it that a transformers model keeps the documents of a row apart.

Most attention layers do, by `position_ids`. Recurrent and convolutional layers, and some older models, do not, and
nothing in a model says so. So the model is asked: it is run on a few tokens, before it is first trained.
"""

from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook

from shardmill.base.errors import ShardmillError

IGNORED = -100  # the label that PyTorch's cross-entropy skips
TENSORS = ("input_ids", "labels", "position_ids")
_waiting: list[Any] = []  # the hook that waits for a model, if there is one


def flattened(inputs: dict[str, Any]) -> dict[str, Any]:
    """As one row, with the sequence lengths that FlashAttention takes."""
    inputs = inputs | {key: inputs[key].reshape(1, -1) for key in TENSORS if inputs.get(key) is not None}
    positions = inputs["position_ids"][0]
    bounds = torch.cat([(positions == 0).nonzero().ravel(), positions.new_tensor([len(positions)])]).int()
    longest = int(bounds.diff().max())
    return inputs | {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def unpacked(inputs: dict[str, Any]) -> dict[str, Any]:
    """Each document in a row of its own, up to its last label. A causal model ignores the padding after it."""
    ids, labels, positions = (inputs[key].ravel() for key in TENSORS)
    rows, trained = (positions == 0).cumsum(0) - 1, labels != IGNORED
    columns = torch.arange(len(ids), device=ids.device) - (positions == 0).nonzero().ravel()[rows]
    lengths = rows.new_zeros(int(rows[-1]) + 1).scatter_reduce(0, rows, (columns + 1) * trained, "amax")
    kept, shape = columns < lengths[rows], (max(1, int((lengths > 0).sum())), max(2, int(lengths.max())))
    places = ((lengths > 0).cumsum(0) - 1)[rows[kept]], columns[kept]
    others = {
        key: value for key, value in inputs.items() if not key.startswith(("cu_seq_lens", "max_length"))
    }
    return others | {
        "input_ids": ids.new_zeros(shape).index_put(places, ids[kept]),
        "labels": ids.new_full(shape, IGNORED).index_put(places, labels[kept]),
        "position_ids": ids.new_zeros(shape).index_put(places, positions[kept]).cummax(1).values,
    }


def guard(model: Any, flatten: bool, unpacks: bool) -> None:
    """Has `model`, and the next model that is called with these inputs, take them in a form that it keeps apart."""

    def found(module: Any, arguments: Any, inputs: dict[str, Any], output: Any) -> Any:
        if torch.compiler.is_compiling() or not _are_ours(inputs) or not hasattr(output, "logits"):
            return None
        _stop_waiting()
        if (own := _guard_of(module, flatten, unpacks)).apart is not None:
            return None
        changed = own.before(module, arguments, inputs)
        return changed and module.forward(*changed[0], **changed[1])

    if model is not None:
        _guard_of(model, flatten, unpacks)
    _stop_waiting()
    # Only a hook that runs after the call is shown its keyword arguments.
    _waiting.append(register_module_forward_hook(found, with_kwargs=True))


def _stop_waiting() -> None:
    while _waiting:
        handle = _waiting.pop()
        handle.remove()
        torch.nn.modules.module._global_forward_hooks_with_kwargs.pop(handle.id, None)  # `remove` leaves it


def _are_ours(inputs: dict[str, Any]) -> bool:
    return all(inputs.get(key) is not None for key in ("input_ids", "position_ids")) and all(
        inputs.get(key) is None for key in ("attention_mask", "past_key_values")
    )


def _guard_of(model: Any, flatten: bool, unpacks: bool) -> "_Guard":
    if (own := vars(model).get("_shardmill_guard")) is None:
        own = vars(model)["_shardmill_guard"] = _Guard()
        model.register_forward_pre_hook(own.before, with_kwargs=True)
        model.register_forward_hook(own.after, prepend=True)
    own.flatten, own.unpacks = flatten, unpacks or own.unpacks
    return own


class _Guard:
    """A model's hooks. Rows are rearranged only here, since `Trainer` sends just plain ones between processes."""

    flatten = unpacks = False
    apart: bool | None = None
    _shape: Any = None  # of the rows that were joined

    @torch.compiler.disable
    def before(self, model: Any, arguments: Any, inputs: dict[str, Any]) -> Any:
        self._shape = None
        if not _are_ours(inputs):
            return None
        joins = self.flatten or "flash" in str(getattr(model.config, "_attn_implementation", ""))
        if self.apart is None:
            self.apart = _keeps_apart(model, inputs["input_ids"].device, joins)
        if self.apart and joins and "cu_seq_lens_q" not in inputs:
            self._shape = inputs["input_ids"].shape
            return arguments, flattened(inputs)
        if self.apart or not (inputs["position_ids"][..., 1:] == 0).any():
            return None
        if self.unpacks and inputs.get("labels") is not None:
            return arguments, unpacked(inputs)
        raise ShardmillError(
            f"{type(model).__name__} lets each document in a row see those before it. Call "
            "`for_transformers(model=model)`, which gives it each document in a row of its own, and let the "
            "model compute the loss from `labels`."
        )

    def after(self, model: Any, arguments: Any, output: Any) -> None:
        logits = getattr(output, "logits", None)
        if self._shape and logits is not None and logits.shape[:2] == (1, self._shape.numel()):
            output["logits"] = logits.view(*self._shape, -1)


@torch.no_grad()
def _keeps_apart(model: Any, device: Any, flatten: bool) -> bool:
    """Whether a second document's logits stay as they are when the first is another."""
    modes, logits = [(module, module.training) for module in model.modules()], []
    positions = torch.arange(8, device=device).repeat(1, 2)
    model.eval()
    try:
        for first in (10, 30):
            ids = positions + torch.tensor([first] * 8 + [50] * 8, device=device)
            inputs = {"input_ids": ids, "position_ids": positions, "use_cache": False}
            logits.append(
                model.forward(**(flattened(inputs) if flatten else inputs))["logits"][0, 8:].float()
            )
    except ValueError:
        if not flatten:
            raise
        return False  # it has no kernel that takes sequence lengths
    finally:
        for module, training in modes:
            module.training = training
    # An expert that is given other tokens beside these rounds otherwise, perhaps in 16 bits.
    rounds = any("experts" in name for name, _ in model.named_modules())
    exact = device.type == "cpu" and model.get_input_embeddings().weight.dtype == torch.float32
    tolerance = 2 * torch.finfo(torch.bfloat16).eps if rounds and not exact else 2e-5
    return bool((logits[0] - logits[1]).norm() <= tolerance * logits[0].norm())
