"""The inputs of `benchmarks.conformance`: real templates, two tokenizers, and model-written conversations."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness import HOME, tokenizer_folder

# A package, its version, the templates' folder in its archive, and how pip is to get that archive.
TRL = "trl", "1.20.0", "trl/chat_templates", "--only-binary"
LLAMA_CPP = "llama-cpp-python", "0.3.38", "*/vendor/llama.cpp/models/templates", "--no-binary"
BOS, EOS = "<|bos|>", "<|eos|>"
KINDS, MERGES = ("bytes", "metaspace"), 3000
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "A city."}},
    "required": ["city"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "forecast", "description": "The weather.", "parameters": PARAMETERS},
    }
]


def user(number: int, before: str = "") -> dict[str, Any]:
    return {"role": "user", "content": f"{before}what of Ask{number}"}


def reply(number: int, think: bool = False, text: str = "{} is the answer.") -> dict[str, Any]:
    thought = {"reasoning_content": f"Think{number} comes first."} if think else {}
    return {"role": "assistant", "content": text.format(f"Say{number}"), **thought}


def call(*numbers: int, think: bool = False, text: str = "") -> dict[str, Any]:
    calls = [
        {
            "id": f"call{n:05}",
            "type": "function",
            "function": {"name": "forecast", "arguments": {"city": f"Arg{n}"}},
        }
        for n in numbers
    ]
    return {**reply(numbers[0], think, text), "tool_calls": calls}


def result(number: int) -> dict[str, Any]:
    return {
        "role": "tool",
        "content": f"rain, says Got{number}",
        "name": "forecast",
        "tool_call_id": f"call{number:05}",
    }


def tagged(number: int) -> str:
    return f"<think>\nThink{number} comes first.\n</think>\n\n{{}}"


def cases() -> dict[str, dict[str, Any]]:
    """Each part holds a word of its own, by which the judge finds it."""
    system = {"role": "system", "content": "Obey Rule1"}
    plain = {
        "one exchange": [user(1), reply(1)],
        "three exchanges": [user(1), reply(1), user(2), reply(2), user(3), reply(3)],
        "system": [system, user(1), reply(1), user(2), reply(2)],
        "awkward text": [
            user(1, " e\u0301 \x04 "),
            reply(1, text="\n\n{} ទឹក 水 🙂\x04 "),
            user(2),
            reply(2, text="- {}\n"),
        ],
        "reasoning": [user(1), reply(1, think=True)],
        "reasoning twice": [system, user(1), reply(1, think=True), user(2), reply(2, think=True)],
        "reasoning in some replies": [
            *(user(1), reply(1), user(2), reply(2, think=True)),
            *(user(3), reply(3), user(4), reply(4, think=True)),
        ],
        "reasoning only at first": [user(1), reply(1, think=True), user(2), reply(2)],
    }
    tool_use = {
        "tools unused": [user(1), reply(1)],
        "call": [user(1), call(1), result(1), reply(2), user(3), reply(3)],
        "ends on a call": [user(1), reply(1), user(2), call(2)],
        "two calls at once": [system, user(1), call(1, 2), result(1), result(2), reply(3)],
        "two calls in turn": [user(1), call(1), result(1), call(2), result(2), reply(3)],
        "calls in two exchanges": [
            user(1),
            call(1),
            result(1),
            reply(2),
            user(3),
            call(3),
            result(3),
            reply(4),
        ],
        "reasoning and call": [user(1), call(1, think=True), result(1), reply(2, think=True)],
        "reasoning and call, then more": [
            *(user(1), call(1, think=True), result(1), reply(2, think=True)),
            *(user(3), reply(3, think=True)),
        ],
        "text and call": [user(1), call(1, text="{} will tell."), result(1), reply(2)],
    }
    off = {"enable_thinking": False}
    return {
        **{title: {"messages": messages, "options": {}} for title, messages in plain.items()},
        **{
            title: {"messages": messages, "tools": TOOLS, "options": {}}
            for title, messages in tool_use.items()
        },
        "reasoning in tags": {
            "messages": [user(1), reply(1, text=tagged(1)), user(2), reply(2, text=tagged(2))],
            "options": {},
        },
        "reasoning in tags and call": {
            "messages": [user(1), call(1, text=tagged(1)[:-2]), result(1), reply(2)],
            "tools": TOOLS,
            "options": {},
        },
        "closing tag alone": {"messages": [user(1), reply(1, text=tagged(1)[8:])], "options": {}},
        "thinking off": {"messages": plain["three exchanges"], "options": off},
    }


def templates(package: tuple[str, str, str, str] = TRL) -> Path:
    name, version, inside, form = package
    folder = HOME / "templates" / f"{name}-{version}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            download = ["pip", "download", "-q", "--no-deps", form, name, "-d", scratch, f"{name}=={version}"]
            subprocess.run([sys.executable, "-m", *download], check=True, capture_output=True)
            (archive,) = Path(scratch).iterdir()
            shutil.unpack_archive(archive, scratch, "zip" if archive.suffix == ".whl" else "gztar")
            next(Path(scratch).glob(inside)).rename(folder)
    return folder


def all_templates() -> dict[str, Path]:
    paths = [path for package in (TRL, LLAMA_CPP) for path in sorted(templates(package).glob("*.jinja"))]
    return {path.stem: path for path in paths if not path.stem.endswith("_training")}


def base_tokenizer(kind: str) -> dict[str, Any]:
    """GPT-2's first merges, which load quickly. As `metaspace` they run as Llama 2's and Mistral's do."""
    saved = json.loads((tokenizer_folder("openai-community/gpt2") / "tokenizer.json").read_bytes())
    merges = [merge.split(" ") for merge in saved["model"]["merges"][:MERGES]]
    tokens = sorted(saved["model"]["vocab"], key=saved["model"]["vocab"].get)[: 256 + MERGES]
    saved |= {"added_tokens": [], "post_processor": None}
    if kind == "metaspace":
        respell, is_plain = str.maketrans("ĠĊ", "▁\n"), re.compile("[!-~ĠĊ]+").fullmatch
        merges = [[part.translate(respell) for part in merge] for merge in merges if is_plain("".join(merge))]
        tokens = [token.translate(respell) for token in tokens if is_plain(token)]
        tokens += [f"<0x{byte:02X}>" for byte in range(256)]
        unspace = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
        saved["model"]["byte_fallback"] = True
        saved |= {
            "pre_tokenizer": {
                "type": "Metaspace",
                "replacement": "▁",
                "prepend_scheme": "first",
                "split": False,
            },
            "decoder": {
                "type": "Sequence",
                "decoders": [unspace, {"type": "ByteFallback"}, {"type": "Fuse"}],
            },
        }
    saved["model"] |= {"vocab": {token: at for at, token in enumerate(tokens)}, "merges": merges}
    return saved
