"""Uses a release's public surface as a user's program does, and describes what it finds.

`freeze.py` runs this under a released commit, and the tests run it under today's code.
"""

import hashlib
import json
import re
import subprocess
import sys

ROUND_TRIP = [
    "plan recipe.yaml --json",
    "build recipe.yaml --workers 1 --recheck --json",
    "build recipe.yaml --locked --json",
    "verify out/frozen --workers 1 --json",
    "inspect out/frozen --json",
    "inspect out/frozen --set flat --lane notes --shard 0 --samples 2 --html page.html --json",
    "diff first out/frozen --json",
    "export out/frozen megatron --to megatron --include-withheld --json",
    "export out/frozen/packed parquet --to parquet --json",
    "publish recipe.yaml --dry-run --json",
    "publish recipe.yaml --json",
    "fetch someone/frozen fetched --revision main",
    "gc --dry-run --json",
    "init data/chats.jsonl --tokenizer tokenizer --name second --layout packed --output second.yaml",
    "--version",
]
# Set, split and arguments of each reader whose state is saved.
READERS = [
    (name, split, {"batch_size": 3, "rank": rank, "world_size": world, "shift": shift})
    for name in ("flat", "packed", "rows")
    for split, rank, world, shift in [
        ("train", 0, 1, True),
        ("train", 2, 3, False),
        ("validation", 0, 1, True),
    ]
]
_DEFINITIONS = """
import json, fruit_assets.definitions, khmer_assets.definitions, shardmill.definitions, zenyx_assets.definitions
names = []
for module in (shardmill, fruit_assets, khmer_assets, zenyx_assets):
    found = module.definitions.defs.get_repository_def()
    kinds = {
        "asset": [key.to_user_string() for key in found.asset_graph.get_all_asset_keys()],
        "check": [key.to_user_string() for key in found.asset_graph.asset_check_keys],
        "job": [name for name in found.job_names if not name.startswith("__")],
        "schedule": [each.name for each in found.schedule_defs],
        "sensor": [each.name for each in found.sensor_defs],
        "resource": [name for name in found.get_top_level_resources() if name == "shardmill"],
    }
    names += [f"{module.__name__} {kind} {name}" for kind, each in kinds.items() for name in each]
print(json.dumps(sorted(names)))
"""


def run(program, folder, line):
    done = subprocess.run([*program, *line.split()], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, f"{line}: {done.stdout}{done.stderr}"
    return done.stdout


def json_keys(value, path=""):
    """Every path of keys. The items of a list share one."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in json_keys(item, f"{path}.{key}")} | {path}
    return (
        {found for item in value for found in json_keys(item, path)} | {path}
        if type(value) is list
        else {path}
    )


def printed_keys(command):
    """`command` runs one line and returns what it printed."""
    printed = {line: command(line) for line in ROUND_TRIP}
    return {line: sorted(json_keys(json.loads(text))) for line, text in printed.items() if "--json" in line}


def flags(command):
    names = dict.fromkeys(line.split()[0] for line in ROUND_TRIP if line[0] != "-")
    return {name: sorted(set(re.findall(r"--[a-z-]+", command(f"{name} --help")))) for name in names}


def dagster_names(folder):
    return json.loads(subprocess.check_output([sys.executable, "-c", _DEFINITIONS], cwd=folder))


def recipe_keys(schema):
    """Each key of each model, and each value that it is limited to."""

    def choices(entry):
        if "$ref" in entry:
            return []
        own = [*entry.get("enum", ()), *([entry["const"]] if "const" in entry else ())]
        return own + [value for each in entry.get("anyOf", ()) for value in choices(each)]

    return sorted(
        f"{name}.{key}{suffix}"
        for name, model in schema["$defs"].items()
        if not name.startswith("Partial")
        for form in model.get("anyOf", [model])
        for key, entry in form.get("properties", {}).items()
        for suffix in ["", *(f"={value}" for value in choices(entry))]
    )


def reader(open_set, release, name, split, arguments):
    opened = open_set(release, name)
    return opened.batches(seed=7, **arguments) if split == "train" else opened.validation(**arguments)


def next_batches(batches, count=40):
    """The hash of the next batches, which is more than an epoch of the frozen sets."""
    total = hashlib.sha256()
    for _, batch in zip(range(count), batches, strict=False):
        for key in ("input_ids", "target_ids", "loss_mask", "position_ids"):
            total.update(f"{batch[key].dtype}{batch[key].shape}".encode() + batch[key].tobytes())
    return total.hexdigest()
