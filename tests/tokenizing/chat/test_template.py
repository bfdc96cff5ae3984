"""The sandbox's shortcuts answer as Jinja's own sandbox does."""

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shardmill.tokenizing.chat.template import Sandbox


def rendered(sandbox, expression):
    source = "{% for m in messages %}{% set kept = 1 %}{{ " + expression + " }}{% endfor %}"
    try:
        return (
            sandbox().from_string(source).render(messages=[{"content": " a,b ", "items": 1, "_own": 2}] * 2)
        )
    except Exception as error:
        return repr(error)


@pytest.mark.parametrize(
    "expression",
    [
        "m.content",
        "m._own",
        "m.missing is defined",
        "m.missing.deeper",
        "m.items() | list",
        "m.pop('content')",
        "m.__class__.__name__",
        "[loop.first, loop.last, loop.index, loop.index0, loop.length, loop.revindex]",
        "loop._iterable.x",
        "m.content.split(sep=',')[0].strip()",
        "m.content.strip(1)",
        "'{0.__class__.__name__}'.format(m)",
        "('{0.__class__.__name__}' | attr('format'))(m)",
    ],
)
def test_an_expression_gives_the_same_text_or_error(expression):
    assert rendered(Sandbox, expression) == rendered(ImmutableSandboxedEnvironment, expression)
