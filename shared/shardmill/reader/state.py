"""What a checkpoint holds, and how a run goes on from one."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardmill.base.errors import ShardmillError
from shardmill.base.numbers import natural, weight_of, whole_number
from shardmill.migrate import reader_state
from shardmill.reader.files import digest_of
from shardmill.reader.layouts import StoredSet
from shardmill.reader.loaders import unwrapped
from shardmill.reader.phases import DRAWS, Phase, Share
from shardmill.reader.pools import Pool, Validation
from shardmill.reader.rewrites import Rewrite, outline_of
from shardmill.reader.schedule import Schedule

STATE_FORMAT = 3
NOT_A_STATE = "This is not a state that this version's `state_dict` made."
OTHER_DATA = "The state was saved from another release or set, whose batches differ"
ADVICE = {
    False: "Open that release, or pass `start_step` to go on with this one. A new stage takes the state as `after`.",
    True: "A stage goes on in the same set, or in a `flat` one whose lanes have the same `val_tokens` and `dedup`.",
}


class History(NamedTuple):
    phases: list[Phase]
    # Of each pool, when it was last drawn from.
    marks: dict[str, list[Any]]
    outlines: dict[str, dict[str, Any]]
    end: int = DRAWS  # the draw at which the saved run was to end

    def text(self, pools: Sequence[Pool], end: int) -> str:
        """One string, since torch.distributed.checkpoint loads only the keys that a fresh state has too."""
        marks = self.marks | {pool.name: [pool.kind, *pool.mark()] for pool in pools}
        outlines = dict(self.outlines)
        if not isinstance(pools[0], Validation):
            lanes = {id(pool.shards): pool for pool in pools}  # a repeated lane is several pools
            made = {key: outline_of(pool) for key, pool in lanes.items()}
            outlines |= {pool.name: made[id(pool.shards)] for pool in pools}
        keys = {name: digest_of(outline)[:12] for name, outline in outlines.items()}
        distinct = {keys[name]: outline for name, outline in outlines.items()}
        return json.dumps([self.phases, marks, keys, distinct, end], separators=(",", ":"))

    @classmethod
    def parse(cls, text: str) -> "History":
        phases, marks, keys, distinct, end = json.loads(text)
        outlines = {name: dict(distinct[key]) for name, key in keys.items()}
        return cls(
            [_phase(*phase) for phase in phases], dict(marks), outlines, whole_number("end", end, 0, DRAWS)
        )

    def renamed(self, names: Mapping[str, str]) -> "History":
        # A pool that is not drawn from now must not keep a name that another has taken.
        names = {name: f"{name}'" for name in self.marks if name in names.values()} | dict(names)
        phases = [
            phase._replace(shares=tuple(s._replace(pool=names.get(s.pool, s.pool)) for s in phase.shares))
            for phase in self.phases
        ]
        marks = {names.get(name, name): mark for name, mark in self.marks.items()}
        outlines = {names.get(name, name): outline for name, outline in self.outlines.items()}
        return History(phases, marks, outlines, self.end)


def _phase(
    stage: int, step: int, draw: int, batch_size: int, world_size: int, seed: int, shares: Any, *more: Any
) -> Phase:
    return Phase(
        natural(stage),
        natural(step),
        natural(draw),
        whole_number("batch_size", batch_size, 1, 1 << 24),
        whole_number("world_size", world_size, 1, 1 << 24),
        whole_number("seed", seed, -(1 << 63), (1 << 64) - 1),
        tuple(Share(pool, weight_of(weight), *rest) for pool, weight, *rest in shares),
        *more,
    )


def first_phase(batch_size: int, world_size: int, seed: int, pools: Sequence[Pool]) -> Phase:
    shares = [(pool.name, pool.weight, pool.extent, pool.windows(pool.extent).size) for pool in pools]
    return _phase(0, 0, 0, batch_size, world_size, seed, shares)


class Resumed(NamedTuple):
    history: History
    unchanged: bool  # whether the run goes on just as it was


def resume(
    state: Mapping[str, Any],
    own: Mapping[str, Any],
    contents: StoredSet,
    pools: Sequence[Pool],
    epochs: int | None,
    new_stage: bool,
) -> Resumed:
    """Goes on from `state` with the settings `own`. Refuses a state after which windows would repeat or be lost."""
    history, rewrites = _history_of(state, own, contents, pools, new_stage)
    last, step = history.phases[-1], whole_number("step", state["step"], history.phases[-1].step, DRAWS)
    phase = first_phase(own["batch_size"], own["world_size"], own["seed"], pools)
    saved, wanted = ({share.pool: share.weight for share in each.shares} for each in (last, phase))
    if not new_stage and saved != wanted and any([*saved.values(), *wanted.values()]):
        raise ShardmillError(
            f"The state was saved with the weights {saved}, not {wanted}. To go on with other weights, pass it "
            "to `batches` as `after`."
        )
    if not last.shares[0].size:
        saved_pools = [rewrites[pool.name].earlier if pool.name in rewrites else pool for pool in pools]
        history = history._replace(phases=reader_state.with_sizes(history.phases, saved_pools))
        last = history.phases[-1]
    # A run's last step may be short.
    draw = natural(min(last.draws_before(step), history.end))
    if not new_stage and not rewrites and [s[:3] for s in last.shares] == [s[:3] for s in phase.shares]:
        whole_steps = draw == last.draws_before(step) or history.end == last.end(epochs)
        if whole_steps and (last.batch_size, last.world_size) == (phase.batch_size, phase.world_size):
            return Resumed(history, True)
        if not last.earlier:
            phase = last.resized(step, draw, phase.batch_size, phase.world_size)
            return Resumed(history._replace(phases=[*history.phases, phase]), False)
    phase = phase._replace(stage=last.stage + new_stage, step=0 if new_stage else step, draw=draw)
    return Resumed(history._replace(phases=_followed(history.phases, phase, pools, rewrites)), False)


def _followed(
    phases: list[Phase], phase: Phase, pools: Sequence[Pool], rewrites: Mapping[str, Rewrite]
) -> list[Phase]:
    """`phases` and then `phase`, which is told what they left."""
    last = phases[-1]
    if rewrites:
        earlier = [rewrites[pool.name].earlier if pool.name in rewrites else pool for pool in pools]
        places = Schedule(earlier, phases).places(phase.draw)
        carried = {name: rewrite.carried(places[name]) for name, rewrite in rewrites.items()}
        phases = [_carrying(each, dict.fromkeys(carried)) for each in phases]
        phase = _carrying(phase, carried)
    cursors = Schedule(pools, [*phases, phase]).cursors[-1].values()
    under_way = phase.counted and any(cursor.left for cursor in cursors)
    left = [cursor.left if cursor.rest or not under_way else cursor.size for cursor in cursors]
    done, into = last.progress(phase.draw) if phase.stage == last.stage else (-under_way, 0)
    shares = tuple(share._replace(left=n) for share, n in zip(phase.shares, left, strict=True))
    return [*phases, phase._replace(shares=shares, done=done, into=into)]


def _carrying(phase: Phase, carried: Mapping[str, Any]) -> Phase:
    return phase._replace(
        shares=tuple(s._replace(carried=carried.get(s.pool, s.carried)) for s in phase.shares)
    )


def _history_of(
    state: Mapping[str, Any],
    own: Mapping[str, Any],
    contents: StoredSet,
    pools: Sequence[Pool],
    new_stage: bool,
) -> tuple[History, dict[str, Rewrite]]:
    """The state's history in the names of `pools`, and how those were rewritten that have not only grown."""
    if state["format"] not in (STATE_FORMAT, *reader_state.FORMATS):
        raise ShardmillError(NOT_A_STATE)
    for key in ("split", "seq_len", "shift", *(() if new_stage else ("seed",))):
        if state[key] != own[key]:
            why = "" if key in ("split", "seed") else " Other windows would cut across those that were read."
            raise ShardmillError(f"The state was saved with {key}={state[key]!r}, not {own[key]!r}.{why}")
    if state["format"] == STATE_FORMAT:
        history = History.parse(state["history"])
    else:
        phases, marks = reader_state.history_of(state, contents, pools)
        history = History([_phase(*phase) for phase in phases], marks, {})
    names = _same_pools(history.marks, pools, new_stage)
    grown = set(names.values())
    names |= {
        pool.name: pool.name for pool in pools if pool.name in history.marks.keys() - grown - names.keys()
    }
    if not names:
        raise ShardmillError(f"{OTHER_DATA}: it shares no data with this one. {ADVICE[new_stage]}")
    history, rewrites = history.renamed(names), {}
    extents = {share.pool: share.extent for phase in history.phases for share in phase.shares}
    for pool in (pool for pool in pools if pool.name in names.values()):
        mark, continues = history.marks[pool.name], pool.name in grown
        outline = history.outlines.get(pool.name) or reader_state.outline_of(
            pool, mark, extents[pool.name], continues
        )
        if continues and outline and outline["exact"] == pool.exact:
            continue
        if not (
            outline
            and mark[0] == pool.kind
            and (rewrite := Rewrite(pool, outline, mark[1:], continues)).known
        ):
            raise ShardmillError(f"{OTHER_DATA}: {pool.difference}. {ADVICE[new_stage]}")
        rewrites[pool.name] = rewrite
    return history, rewrites


def _same_pools(marks: Mapping[str, list[Any]], pools: Sequence[Pool], new_stage: bool) -> dict[str, str]:
    """The present name of each saved pool that has at most grown. A link or a renamed lane is known by its tokens."""

    def continues(pool: Pool, name: str) -> bool:
        return marks[name][0] == pool.kind and pool.continues(marks[name][1:], exactly=not new_stage)

    names = {pool.name: pool.name for pool in pools if pool.name in marks and continues(pool, pool.name)}
    for pool in pools:
        if pool.name not in names.values():
            found = next((name for name in marks if name not in names and continues(pool, name)), None)
            names |= {} if found is None else {found: pool.name}
    return names


def arguments_of(state: Mapping[str, Any]) -> dict[str, Any]:
    """What to pass to `batches` for a reader that is like the one that saved `state`."""
    state = unwrapped(state)
    shares = _phase(*json.loads(state["history"])[0][-1]).shares if "history" in state else ()
    weights = {share.pool: share.weight for share in shares if share.pool and share.weight}
    keys = ("batch_size", "seed", "world_size", "seq_len", "shift")
    return {key: state[key] for key in keys} | {"weights": weights or None}
