"""Finds a tokenizer's files, on disk or on the Hub."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from shardmill.base.digests import digest, file_sha256
from shardmill.base.errors import ShardmillError
from shardmill.recipe.tokenizer import TokenizerSpec

CONFIG, TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
# Older repos name their tokens only in these.
TOKENS_MAP, ADDED_TOKENS, MODEL_CONFIG = "special_tokens_map.json", "added_tokens.json", "config.json"
USUAL_EOS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
MODELS = ("tokenizer.json", "tokenizer.model", "spiece.model")
# In the order in which transformers adds them.
TOKEN_NAMES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
WHOLE_TOKEN = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
_ADDED_TOKENS = re.compile(rb'"added_tokens"\s*:\s*(?=\[)')


@dataclass(frozen=True)
class TokenizerFiles:
    """All that a worker needs to load the tokenizer."""

    name: str  # safe to publish
    revision: str | None
    model: Path
    sha256: str
    tokens: dict[str, str]  # "eos" -> its text, and so on
    template: str | None
    template_options: dict[str, Any]
    tool_template: str | None = None  # for conversations with tools, where the tokenizer names one
    added: tuple[dict[str, Any], ...] = ()  # tokens that the config adds to the model's file, or changes
    word_start: str | None = None  # where transformers puts `▁` for a Llama file that says otherwise
    adds_bos: bool = False  # by the config of a SentencePiece model, which cannot say so itself
    is_trained: bool = False  # by `tokenizer.train`

    @property
    def is_sentencepiece(self) -> bool:
        return self.model.suffix.lower() != ".json"

    @property
    def digest(self) -> str:
        rare: list[Any] = [self.tool_template, self.added] if self.tool_template or self.added else []
        rare += filter(None, [self.word_start, self.adds_bos])
        return digest(self.sha256, self.tokens, self.template, self.template_options, *rare)

    @property
    def all_templates(self) -> str:
        """To search for a token or a variable."""
        return (self.template or "") + (self.tool_template or "")

    @property
    def is_amended(self) -> bool:
        return bool(self.added or self.word_start)

    def contents(self) -> bytes:
        """The model's file, as the config amends it."""
        if not self.is_amended:
            return self.model.read_bytes()
        saved = orjson.loads(self.model.read_bytes())
        tokens = {token["id"]: token for token in [*(saved.get("added_tokens") or ()), *self.added]}
        saved["added_tokens"] = [tokens[number] for number in sorted(tokens)]
        return orjson.dumps(saved | (_llama_steps(self.word_start) if self.word_start else {}))


def find_tokenizer(spec: TokenizerSpec, revision: str | None = None) -> TokenizerFiles:
    """`revision` is the commit in the lock, which holds unless the recipe names another."""
    path = spec.base / Path(spec.path).expanduser()
    wanted = [spec.file] if spec.file else list(MODELS)
    if path.exists():
        folder, wanted = (path, wanted) if path.is_dir() else (path.parent, [path.name])
        name, revision = path.resolve().name, None
    elif re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", spec.path) and not spec.path.endswith((".json", ".model")):
        from shardmill.hub.tokenizers import download_tokenizer

        name = spec.path
        extras = [CONFIG, TEMPLATE, TOOL_TEMPLATE, TOKENS_MAP, ADDED_TOKENS, MODEL_CONFIG]
        folder, revision = download_tokenizer(name, spec.revision or revision, wanted, extras)
    else:
        raise ShardmillError(
            f"The tokenizer `{path.name}` does not exist. `tokenizer.path` is relative to the recipe's folder."
        )
    model = next((folder / file for file in wanted if (folder / file).is_file()), None)
    if model is None:
        raise ShardmillError(
            f"The tokenizer `{name}` has no {' or '.join(wanted)}. Name its file in `tokenizer.file`."
        )
    config, is_json = _merged_config(model.parent), model.suffix.lower() == ".json"
    if is_json and not (spec.eos or config.get("eos_token")):
        config["eos_token"] = _unnamed_eos(model)
    tokens = {key: getattr(spec, key, None) or _text(config.get(f"{key}_token")) for key in TOKEN_NAMES}
    template, tool_template = _templates(spec, model.parent, config)
    own = _model_specific_tokens(config)
    read = {key: text for key, text in own.items() if key in f"{template or ''} {tool_template or ''}"}
    tokens |= {key.removesuffix("_token"): text for key, text in read.items() if key.endswith("_token")}
    variables = {key: text for key, text in read.items() if not key.endswith("_token")}
    return TokenizerFiles(
        name=name,
        revision=revision,
        model=model,
        sha256=file_sha256(model),
        tokens={key: text for key, text in tokens.items() if text},
        template=template,
        template_options={**variables, **spec.template_options},
        tool_template=tool_template,
        added=_added_by_config(model, config) if is_json else (),
        word_start=_word_start(model, config) if is_json else None,
        adds_bos=not is_json and bool(config.get("add_bos_token")),
    )


def release_files(files: TokenizerFiles) -> dict[str, bytes]:
    """The tokenizer as a folder that `find_tokenizer` and transformers both open."""
    config: dict[str, Any] = {f"{key}_token": text for key, text in files.tokens.items()}
    if files.added:
        config["added_tokens_decoder"] = {
            str(token["id"]): {key: token[key] for key in ("content", *WHOLE_TOKEN)} for token in files.added
        }
    if files.word_start:
        legacy, spaced = files.word_start == "always", files.word_start != "never"
        config |= {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "add_prefix_space": spaced}
    if files.is_trained:
        config |= {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    if files.adds_bos:
        config["add_bos_token"] = True
    return {
        MODELS[files.is_sentencepiece]: files.model.read_bytes(),
        CONFIG: orjson.dumps(config, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE),
        **({TEMPLATE: files.template.encode()} if files.template else {}),
        **({TOOL_TEMPLATE: files.tool_template.encode()} if files.tool_template else {}),
    }


def _config(path: Path) -> dict[str, Any]:
    try:
        return dict(orjson.loads(path.read_text("utf-8-sig"))) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise ShardmillError(f"The tokenizer's {path.name} is not a JSON object: {error}.") from None


def _merged_config(folder: Path) -> dict[str, Any]:
    """As in transformers, the older files override a config that lists no added tokens."""
    config = _config(folder / CONFIG)
    if "added_tokens_decoder" in config:
        named = {key: value for key, value in config.items() if value}
        return config if _text(config.get("eos_token")) else _config(folder / TOKENS_MAP) | named
    config = config | _config(folder / TOKENS_MAP)
    special = [_text(config.get(f"{name}_token")) for name in TOKEN_NAMES] + _extra_tokens(config)
    added = {
        str(at): {"content": text, "special": text in special}
        for text, at in _config(folder / ADDED_TOKENS).items()
    }
    return config | {"older_added_tokens": added}


def _model_specific_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Such as `image_token`. A template can read them."""
    usual, mapping = {f"{name}_token" for name in TOKEN_NAMES}, config.get("extra_special_tokens")
    named = {key: value for key, value in config.items() if key.endswith("_token") and key not in usual}
    named |= mapping if isinstance(mapping, dict) else {}
    return {key: text for key, value in named.items() if isinstance(text := _text(value), str)}


def _extra_tokens(config: dict[str, Any]) -> list[str | None]:
    lists = (config.get(key) for key in ("additional_special_tokens", "extra_special_tokens"))
    return [_text(token) for tokens in lists if isinstance(tokens, list) for token in tokens]


def _word_start(model: Path, config: dict[str, Any]) -> str | None:
    """transformers replaces a `LlamaTokenizer` file's own handling of spaces, except for other types of model."""
    if not str(config.get("tokenizer_class")).startswith("LlamaTokenizer"):
        return None
    scheme = (
        "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
    )
    saved = _config(model)
    if not saved.get("model", {}).get("byte_fallback") or _llama_steps(scheme).items() <= saved.items():
        return None
    return scheme if _config(model.parent / MODEL_CONFIG).get("model_type", "llama") == "llama" else None


def _llama_steps(scheme: str) -> dict[str, Any]:
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return {"normalizer": None, "pre_tokenizer": spaces}


def _unnamed_eos(model: Path) -> str | None:
    """The added token that the model's config gives by id, or else the only one with a usual name."""
    added = {token.get("id"): token.get("content") for token in _config(model).get("added_tokens") or ()}
    number = _config(model.parent / MODEL_CONFIG).get("eos_token_id")
    if number is not None:
        return added.get(number) if isinstance(number, int) else None
    usual = [text for text in added.values() if text in USUAL_EOS]
    return usual[0] if len(usual) == 1 else None


def _text(token: Any) -> str | None:
    return token.get("content") if isinstance(token, dict) else token


def _added_by_config(model: Path, config: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    """As transformers adds them: in the order of the config's ids, each at the next free id."""
    own = {token["content"]: token for token in _own_added_tokens(model)}
    try:
        older = {
            at: token
            for at, token in config.get("older_added_tokens", {}).items()
            if token["content"] not in own
        }
        listed = sorted((config.get("added_tokens_decoder") or older).items(), key=lambda item: int(item[0]))
        wanted = {
            token["content"]: {"normalized": not token.get("special"), "special": False} | token
            for _, token in listed
        }
        named = [_text(config.get(f"{name}_token")) for name in TOKEN_NAMES]
        extra = [*_model_specific_tokens(config).values(), *_extra_tokens(config)]
        only_named = set(named) - wanted.keys() - set(extra)
        for text in filter(None, named + extra):
            wanted.setdefault(text, {})
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ShardmillError(f"The tokenizer's {CONFIG} lists its added tokens wrongly: {error!r}.") from None
    ids = {text: token["id"] for text, token in own.items()}
    if wanted.keys() - own.keys():
        vocab = _config(model).get("model", {}).get("vocab", {})
        ids = (vocab if isinstance(vocab, dict) else {piece[0]: at for at, piece in enumerate(vocab)}) | ids
    added, free = [], max(ids.values(), default=-1) + 1
    for text, token in wanted.items():
        if text in only_named and text in ids:  # it is a control token as it stands
            continue
        flags = {key: token.get(key, own.get(text, WHOLE_TOKEN).get(key, False)) for key in WHOLE_TOKEN}
        # `special` alone changes no id.
        if text not in own or any(
            flags[key] != own[text].get(key, False) for key in flags if key != "special"
        ):
            added.append({"id": ids.get(text, free), "content": text, **flags})
            free += text not in ids
    return tuple(added)


def _own_added_tokens(model: Path) -> list[dict[str, Any]]:
    """Parses that list alone, since the vocabulary after it may take a tenth of a second."""
    contents = model.read_bytes()
    if not (found := _ADDED_TOKENS.search(contents)):
        return []
    try:
        return json.JSONDecoder().raw_decode(contents[found.end() :].decode())[0]
    except ValueError as error:
        raise ShardmillError(f"{model.name} is not a usable tokenizer: {error}") from None


def _templates(spec: TokenizerSpec, folder: Path, config: dict[str, Any]) -> tuple[str | None, str | None]:
    """The default one and the one for tools. As in transformers, files come before the config."""
    chosen, fallback = (recipes_template(spec, name) for name in (spec.chat_template, spec.fallback_template))
    if chosen is not None:
        return chosen, None
    default, for_tools = (_read_template(folder / name) for name in (TEMPLATE, TOOL_TEMPLATE))
    if default is None and for_tools is None:
        named = config.get("chat_template")
        if isinstance(named, list):
            named = {entry.get("name"): entry.get("template") for entry in named}
        default, for_tools = (
            map(named.get, ("default", "tool_use")) if isinstance(named, dict) else (named, None)
        )
    if not default:
        return for_tools or fallback, None
    return default, None if for_tools == default else for_tools


def recipes_template(spec: TokenizerSpec, name: str | None) -> str | None:
    if name and not (spec.base / name).is_file():
        raise ShardmillError(f"The chat template `{Path(name).name}` does not exist beside the recipe.")
    return _read_template(spec.base / name) if name else None


def _read_template(path: Path) -> str | None:
    try:
        return path.read_text("utf-8-sig") if path.is_file() else None
    except UnicodeDecodeError:
        raise ShardmillError(f"The chat template `{path.name}` is not UTF-8. Save it as UTF-8.") from None
