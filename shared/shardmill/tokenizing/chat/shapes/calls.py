"""Brings tool calls and tool definitions, as each vendor spells them, into OpenAI's form."""

import ast
import json
import warnings
from contextlib import suppress
from typing import Any

from shardmill.base.errors import Rejected
from shardmill.tokenizing.chat.shapes.nodes import Node, parsed

ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "params")
CALL_ID_KEYS = ("call_id", "tool_call_id", "tool_use_id", "toolcallid", "tooluseid")
NAME_KEYS = ("name", "toolname", "tool_name")


def calls_of(node: Node, null_filled: bool) -> list[dict[str, Any]]:
    """One call or a list, as objects, as JSON, or written as Python: `tide(port="Cork")`."""
    calls = node.parsed()
    if isinstance(calls.value, str):
        return _python_calls(calls.value)
    return [call_of(call.parsed(), null_filled and calls is node) for call in calls.items()]


def call_of(call: Node, null_filled: bool) -> dict[str, Any]:
    function = call.take("function") if isinstance(call.peek("function"), dict) else call
    call.pop("type")
    number = call.pop(*CALL_ID_KEYS, "id", filled=True)
    name, given = function.pop(*NAME_KEYS), function.pop(*ARGUMENT_KEYS, filled=True)
    if not name or not isinstance(name, str):
        raise Rejected("bad_tool_call", "a call is not a JSON object with a `name`")
    arguments = parsed(given or {})
    if isinstance(arguments, str):  # JSON that was encoded twice
        with suppress(ValueError):
            arguments = parsed(json.loads(arguments))
    if not isinstance(arguments, dict):
        raise Rejected("bad_tool_call", f"the arguments of {name!r} are not a JSON object")
    if null_filled and arguments is given:
        arguments = without_nulls(arguments)
    return {"id": str(number), **_call(name, arguments)} if number else _call(name, arguments)


def _call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant({"true": True, "false": False, "null": None}[node.id])


def _python_calls(text: str) -> list[dict[str, Any]]:
    """A call on each line, or a list of them. Nothing is run: arguments must be named, and literal."""
    try:
        with warnings.catch_warnings(action="ignore"):
            lines = [
                line.value if isinstance(line, ast.Expr) else line for line in ast.parse(text.strip()).body
            ]
        calls = [call for line in lines for call in (line.elts if isinstance(line, ast.List) else [line])]
        return list(map(_python_call, calls))
    except (ValueError, TypeError, KeyError, SyntaxError, MemoryError):
        raise Rejected("bad_tool_call", "a call is neither JSON nor `name(key=value)`") from None


def _python_call(call: ast.AST) -> dict[str, Any]:
    if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
        raise ValueError
    arguments = {str(each.arg): ast.literal_eval(_JsonNames().visit(each.value)) for each in call.keywords}
    return _call(ast.unparse(call.func), arguments)


def tools_of(node: Node, null_filled: bool) -> list[dict[str, Any]] | None:
    """Each definition goes to the template whole."""
    tools = node.parsed()
    if not tools.value or (isinstance(tools.value, str) and tools.value.strip() in ("", "null")):
        return None
    listed = []
    for tool in map(parsed, tools.value if isinstance(tools.value, list) else [tools.value]):
        if not isinstance(tool, dict):
            raise Rejected("bad_tools", "the tool definitions are not JSON objects")
        if tool.get("functionDeclarations") or tool.get("function_declarations"):
            listed += (
                tools_of(tools.item(tool).take("functiondeclarations", "function_declarations"), null_filled)
                or []
            )
        elif tools is node:
            listed.append(_tool(without_nulls(tool, () if null_filled else ("default", "const"))))
        else:
            listed.append(_tool(tool))
    return listed


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "name" not in tool or "function" in tool:
        return tool
    renamed = {} if "parameters" in tool else {"input_schema": "parameters"}
    function = {renamed.get(key, key): value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {k: without_nulls(v, keep) for k, v in value.items() if v is not None or k in keep}
    return [without_nulls(item, keep) for item in value] if isinstance(value, list) else value
