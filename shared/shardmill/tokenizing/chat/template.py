"""Runs a chat template in Jinja's sandbox, with the filters and globals that transformers gives it."""

import copy
import json
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shardmill.base.errors import ShardmillError
from shardmill.tokenizing.chat.budget import Budget
from shardmill.tokenizing.files import TokenizerFiles

# What `strftime_now` takes for today, so that a build's bytes do not depend on the day.
TODAY = datetime(2025, 1, 1)


class TemplateFailure(Exception):
    """The template raised an error, its own or Python's, on a conversation."""


class _Generation(Extension):
    """Accepts `generation` tags. They are a scope, as in transformers, and say nothing about the mask."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_DICT_NAMES = frozenset(dir(dict))
_LOOP_NAMES = frozenset(("first", "last", "index", "index0", "length"))


class Sandbox(ImmutableSandboxedEnvironment):
    """Its methods give Jinja's answers sooner. Jinja's look-ups would cost more than all the rest of a turn."""

    _verdicts: ClassVar[dict[tuple[type, str], bool]] = {}

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        self.filters["tojson"] = _tojson
        del self.filters["random"], self.globals["lipsum"]

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """The verdict depends on the type and the name alone."""
        if (verdict := self._verdicts.get((type(obj), attr))) is None:
            verdict = self._verdicts[type(obj), attr] = super().is_safe_attribute(obj, attr, value)
        return verdict

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_NAMES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is LoopContext and attribute in _LOOP_NAMES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class Template:
    def __init__(self, files: TokenizerFiles, source: str | None) -> None:
        if not source:
            raise ShardmillError(
                "The tokenizer has no chat template. Name one in `tokenizer.chat_template`, "
                "or on the lane set `template: none` to train on each prompt's completion, "
                "or `kind: text` to train on all the turns as plain text."
            )
        self.source, sandbox = source, Sandbox()
        try:
            tree = sandbox.parse(source)
            self._names = {name.name for name in tree.find_all(nodes.Name)}
            self._budget = Budget(sandbox, tree)
            self._template = sandbox.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise ShardmillError(
                f"The chat template is not valid, at line {error.lineno}: {error.message}"
            ) from None
        self.variables = {
            "raise_exception": _raise_exception,
            "strftime_now": TODAY.strftime,
            "documents": None,
            **{f"{name}_token": text for name, text in files.tokens.items()},
            **files.template_options,
        }

    def reads(self, variable: str) -> bool:
        return variable in self._names

    def given(self, variables: dict[str, Any]) -> "Template":
        other = copy.copy(self)
        other.variables = self.variables | variables
        return other

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: Any,
        prompt: bool = False,
        own: dict[str, Any] | None = None,
    ) -> str:
        """With `prompt`, the text ends where a model would begin its reply. `own` are the record's variables."""
        variables = {
            **self.variables,
            **(own or {}),
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": prompt,
        }
        self._budget.start(variables)
        try:
            return self._template.render(variables)
        except Exception as error:
            raise TemplateFailure(str(error) or type(error).__name__) from None
