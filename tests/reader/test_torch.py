"""The reader under the real DataLoaders and transformers.

They are not among the test dependencies. These tests build nothing, so any environment that has them will do:
`PYTHONPATH=.:shared pytest --noconftest tests/reader/test_torch.py`.
"""

import io
import itertools
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from shardmill import ShardmillError, open_set
from tests.reader.server import Server

torch = pytest.importorskip("torch", reason="torch is not installed")
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    with tarfile.open(Path(__file__).parents[1] / "compatibility/format_1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "out/frozen"


class Returning(torch.utils.data.IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return self.batches


class Yielding(Returning):
    def __iter__(self):
        yield from self.batches

    def state_dict(self):
        return {"mine": self.batches.state_dict()}

    def load_state_dict(self, state):
        self.batches.load_state_dict(state["mine"])


WRAPPERS = {
    "indexed": lambda batches: batches,
    "returning": Returning,
    "yielding": Yielding,
    "transformers": lambda batches: batches.for_transformers(),
}
every_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def ids(batches, count):
    return [batch["input_ids"].tolist() for batch in itertools.islice(batches, count)]


@every_wrapper
@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("earlier", [0, 4])
def test_the_saved_step_is_the_one_reached(frozen, wrap, workers, earlier):
    data = open_set(frozen, "flat")
    batches = data.batches(2, start_step=5, shift=False)
    ids(batches, earlier)
    loader = torch.utils.data.DataLoader(wrap(batches), batch_size=None, num_workers=workers)
    wanted = ids(data.batches(2, start_step=5 + earlier, shift=False), 10)
    for consumed, batch in enumerate(itertools.islice(loader, 10), 1):
        assert batch["input_ids"].tolist() == wanted[consumed - 1]
        assert batches.state_dict(earlier + consumed)["step"] == 5 + earlier + consumed


@every_wrapper
@pytest.mark.parametrize(("workers", "every"), [(0, 1), (3, 1), (2, 3)])
def test_a_stateful_loader_resumes_on_any_sizes(frozen, wrap, workers, every):
    stateful = pytest.importorskip("torchdata.stateful_dataloader", reason="torchdata is not installed")
    data = open_set(frozen, "packed")

    def batches(size, state=None):
        found = data.batches(size, shift=False)
        if state:
            found.load_state_dict(state)
        return found

    def loader(source, state=None):
        keys = {"batch_size": None, "num_workers": workers, "snapshot_every_n_steps": every}
        found = stateful.StatefulDataLoader(wrap(source), **keys)
        found.load_state_dict(state or {})
        return found

    def saved(loader):
        torch.save(loader.state_dict(), file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    whole, first = ids(batches(2), 20), loader(batches(2))
    assert ids(first, 7) == whole[:7]
    second = loader(batches(2), saved(first))
    assert ids(second, 4) == whole[7:11]
    third, wanted = loader(batches(3, saved(second))), ids(batches(3, batches(2).state_dict(11)), 9)
    assert ids(third, 5) == wanted[:5]
    assert ids(loader(batches(3), saved(third)), 4) == wanted[5:]
    if workers or wrap is WRAPPERS["indexed"]:
        with pytest.raises(Exception, match="can only resume a run as it was"):
            ids(loader(batches(3), saved(second)), 1)
    else:
        assert ids(loader(batches(3), saved(second)), 9) == wanted


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_stream_from_a_url(frozen, tmp_path, start, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server(frozen) as server:
        batches = open_set(server.url, "rows", cache=tmp_path).batches(9, epochs=2)
        batches[0]  # so that the workers start beside threads that are fetching
        loader = torch.utils.data.DataLoader(batches, None, num_workers=2, multiprocessing_context=start)
        assert ids(loader, None) == ids(open_set(frozen, "rows").batches(9, epochs=2), None)


@pytest.fixture
def model(frozen):
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=open_set(frozen, "flat").vocab_size, initializer_range=0.5, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def assert_documents_are_apart(model, inputs, logits):
    positions = inputs["position_ids"].ravel()
    bounds = [*(positions == 0).nonzero().ravel().tolist(), len(positions)]
    assert (inputs["labels"].ravel()[bounds[:-1]] == -100).all()
    for a, b in itertools.pairwise(bounds):
        b -= int(positions[b - 1] != b - a - 1)  # the last token of a full window is only a label
        alone = model.forward(input_ids=inputs["input_ids"].ravel()[None, a:b]).logits[0]
        torch.testing.assert_close(logits.flatten(0, 1)[a:b], alone, atol=2e-3, rtol=0)
    return bounds


@pytest.mark.parametrize("name", ["flat", "packed", "rows"])
@pytest.mark.parametrize("flatten", [False, True])
def test_a_document_s_logits_are_its_own(frozen, model, name, flatten):
    data = open_set(frozen, name)
    inputs, plain = next(iter(data.batches(4).for_transformers(flatten))).to("cpu"), next(data.batches(4))
    output = model(**inputs)
    bounds = assert_documents_are_apart(model, inputs, output.logits)
    assert len(bounds) > 5
    assert not flatten or (inputs["cu_seq_lens_q"].tolist(), inputs["cu_seq_lens_k"].dtype) == (
        bounds,
        torch.int32,
    )
    trained = torch.from_numpy(plain["loss_mask"]) & (inputs["position_ids"].view(4, -1)[:, 1:] > 0)
    logits, targets = (
        output.logits.view(4, -1, data.vocab_size)[:, :-1],
        torch.from_numpy(plain["target_ids"]),
    )
    torch.testing.assert_close(
        output.loss, torch.nn.functional.cross_entropy(logits[trained], targets[trained])
    )


def trainer(model, dataset, folder, evaluated=None, **keys):
    import transformers

    keys = {"per_device_train_batch_size": 4, "use_cpu": True, "report_to": [], "disable_tqdm": True} | keys
    arguments = transformers.TrainingArguments(folder, **keys)
    return transformers.Trainer(model, arguments, dataset.collate, dataset, evaluated)


def watched(model, width):
    """The rows of each training step from now on."""
    seen = []

    def note(model, _, inputs, output):
        if model.training:
            assert_documents_are_apart(model, inputs, output.logits)
            seen.append(inputs["input_ids"].view(-1, width).tolist())

    model.register_forward_hook(note, with_kwargs=True)
    return seen


@pytest.mark.parametrize(("flatten", "workers"), [(False, 0), (True, 0), (False, 2)])
def test_trainer_trains_evaluates_and_resumes_with_the_same_object(frozen, model, tmp_path, flatten, workers):
    data = open_set(frozen, "packed")
    wanted, dataset = ids(data.batches(4, shift=False), 4), data.batches(1).for_transformers(flatten)
    seen, evaluated = watched(model, len(wanted[0][0])), data.validation(1).for_transformers(flatten)
    keys = {"max_steps": 4, "save_steps": 2, "eval_steps": 2, "eval_strategy": "steps"}
    (first := trainer(model, dataset, tmp_path, evaluated, dataloader_num_workers=workers, **keys)).train()
    assert sum("eval_loss" in entry for entry in first.state.log_history) == 2
    first.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert seen == wanted + wanted[2:]
    with pytest.raises(ShardmillError, match=r"Give it `batches\(1\)`"):
        trainer(model, data.batches(2).for_transformers(), tmp_path, max_steps=1).train()


@pytest.mark.parametrize("workers", [0, 2])
def test_trainer_counts_epochs_and_each_has_its_own_order(frozen, model, tmp_path, workers):
    data = open_set(frozen, "packed")
    rows = [row for batch in ids(data.batches(1, shift=False, epochs=3), None) for row in batch]
    seen, steps = watched(model, len(rows[0])), -(-len(rows) // 3 // 7)
    keys = {
        "dataloader_num_workers": workers,
        "dataloader_persistent_workers": workers > 0,
        "save_steps": steps + 1,
    }
    dataset = data.batches(1, epochs=1).for_transformers()
    trainer(model, dataset, tmp_path, num_train_epochs=3, per_device_train_batch_size=7, **keys).train()
    assert [row for batch in seen for row in batch] == rows
    trainer(model, dataset, tmp_path, num_train_epochs=3, per_device_train_batch_size=7, **keys).train(
        resume_from_checkpoint=str(tmp_path / f"checkpoint-{steps + 1}")
    )
    assert seen[3 * steps :] == seen[steps + 1 : 3 * steps]


def test_trainer_stops_at_a_flipped_bit(frozen, model, tmp_path):
    path = min(shutil.copytree(frozen, tmp_path / "copy").rglob("train_*.npy"))
    path.write_bytes((data := path.read_bytes())[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    seen = watched(model, np.load(path).shape[1])
    with pytest.raises(ShardmillError, match=f"{path.name} is damaged"):
        trainer(
            model, open_set(tmp_path / "copy", "rows").batches(1, epochs=1).for_transformers(), tmp_path
        ).train()
    assert not any(row in np.load(path).tolist() for batch in seen for row in batch)


TWO_PROCESSES = """
import json, sys, torch, transformers
from shardmill import open_set

frozen, folder, rank = *sys.argv[1:3], int(sys.argv[3])
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
data, model, seen = open_set(frozen, "packed"), transformers.AutoModelForCausalLM.from_pretrained(folder), []
dataset = data.batches(1).for_transformers(flatten=True, model=model)
note = lambda model, _, given, __: seen.append([model.training, given["input_ids"].tolist(), "cu_seq_lens_q" in given])
model.register_forward_hook(note, with_kwargs=True)
sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": len(data.validation(1)) - 1}
arguments = transformers.TrainingArguments(folder, max_steps=3, use_cpu=True, report_to=[], save_strategy="no", **sizes)
trainer = transformers.Trainer(model, arguments, dataset.collate, dataset, data.validation(1).for_transformers(True))
trainer.train()
json.dump([seen[:3], trainer.evaluate()["eval_loss"]], open(f"{folder}/{rank}.json", "w"))
"""


def test_trainer_on_two_processes_reads_the_rows_of_one_and_evaluates_flattened(frozen, model, tmp_path):
    model.save_pretrained(tmp_path)
    shared = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", TWO_PROCESSES, frozen, tmp_path, rank],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"},
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    (first, loss), (second, _) = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")
    wanted = (
        np.array(ids(open_set(frozen, "packed").batches(4, shift=False), 3)).reshape(3, 2, 1, -1).tolist()
    )
    assert [[a[1], b[1]] for a, b in zip(first, second, strict=True)] == wanted
    assert all(training and lengths for training, _, lengths in first + second) and loss > 0


def test_collate_keeps_the_sequence_lengths(frozen):
    data = open_set(frozen, "packed")
    dataset, wanted = (
        data.batches(1).for_transformers(True),
        next(iter(data.batches(3).for_transformers(True))),
    )
    found = dataset.collate(list(itertools.islice(dataset, 3)))
    assert (
        torch.equal(found["cu_seq_lens_q"], wanted["cu_seq_lens_q"])
        and found["max_length_k"] == wanted["max_length_k"]
    )


def tiny(family, vocab_size, **keys):
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": vocab_size}
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes, **keys)
    )


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_window_fits_a_model_of_seq_len_positions(frozen, attention):
    data = open_set(frozen, "flat")
    model = tiny("gpt2", data.vocab_size, n_positions=8, attn_implementation=attention).eval()
    keys = {"seq_len": 8, "weights": {"notes": 1}}
    inputs, plain = next(iter(data.batches(30, **keys).for_transformers())), next(data.batches(30, **keys))
    whole = torch.from_numpy(plain["position_ids"][:, -1] == 7) & (inputs["position_ids"][:, -1] > 0)
    assert whole.any() and torch.equal(
        inputs["labels"][whole, 1:], torch.from_numpy(plain["target_ids"])[whole]
    )
    torch.testing.assert_close(
        model(**inputs).logits[whole, :-1], model(inputs["input_ids"][whole, :-1]).logits
    )


SMALL = {"intermediate_size": 32, "num_key_value_heads": 2}
LEAKING = {
    "bloom": {},
    "lfm2": SMALL | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": SMALL
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}


def test_a_model_with_experts_is_not_refused(frozen):
    data = open_set(frozen, "packed")
    model = tiny("mixtral", data.vocab_size, num_local_experts=4, **SMALL)
    inputs = next(iter(data.batches(2).for_transformers()))
    assert model(**inputs).logits.shape[:2] == inputs["input_ids"].shape


@pytest.mark.parametrize("family", LEAKING)
@pytest.mark.parametrize("flatten", [False, True])
def test_a_model_that_lets_documents_see_each_other_is_refused_or_given_them_apart(
    frozen, tmp_path, family, flatten
):
    data = open_set(frozen, "packed")
    model = tiny(family, data.vocab_size, **LEAKING[family]).eval()
    with pytest.raises(ShardmillError, match=r"for_transformers\(model=model\)"):
        trainer(model, data.batches(1).for_transformers(flatten), tmp_path, max_steps=1).train()
    inputs = next(iter(data.batches(2).for_transformers(flatten, model=model.eval())))
    tokens, labels, positions = (inputs[key].ravel() for key in ("input_ids", "labels", "position_ids"))
    losses = [
        torch.nn.functional.cross_entropy(
            model(tokens[None, a:b]).logits[0, :-1], labels[a + 1 : b], reduction="sum"
        )
        for a, b in itertools.pairwise([*(positions == 0).nonzero().ravel().tolist(), len(tokens)])
    ]
    torch.testing.assert_close(model(**inputs).loss, sum(losses) / (labels != -100).sum())
    trainer(model, data.batches(1).for_transformers(flatten, model=model), tmp_path, max_steps=1).train()
