"""Finds the variables that a chat template takes from outside, such as `documents` or `enable_thinking`."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

# What every rendering is given, whatever the record holds.
_SUPPLIED = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"}


@lru_cache(maxsize=8)
def variables_of(template: str) -> frozenset[str]:
    """Empty for a template that is not valid, which its encoder reports."""
    # Text lanes are spared loading Jinja.
    import jinja2.meta

    from shardmill.tokenizing.chat.template import Sandbox

    try:
        tree = Sandbox().parse(template)
        undeclared = jinja2.meta.find_undeclared_variables(tree)
    except jinja2.TemplateSyntaxError:
        return frozenset()
    # Jinja also lists a name that is set inside an `if`. An input is read before it is first set.
    first_use = {name.name: name.ctx for name in reversed(list(_names(tree)))}
    return frozenset(
        name for name in undeclared - _SUPPLIED if first_use[name] == "load" and not name.endswith("_token")
    )


def _names(node: Any) -> Iterator[Any]:
    """In the order in which they are evaluated."""
    from jinja2 import nodes

    if isinstance(node, nodes.Name):
        yield node
    for child in [node.node, node.target] if isinstance(node, nodes.Assign) else node.iter_child_nodes():
        yield from _names(child)
