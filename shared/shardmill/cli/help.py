"""A command's help, in the words of the manual's reference. Typer's own shows Python's types and ranges."""

from typing import Any

from typer.core import TyperCommand


def describe(parameter: Any) -> tuple[str, str]:
    """An argument or option as it is typed, and what it means."""
    name = parameter.metavar or (
        "N" if getattr(parameter, "min", None) is not None else parameter.name.upper()
    )
    if parameter.param_type_name == "argument":
        word = name + "..." * (parameter.nargs == -1)
    else:
        word = " / ".join(parameter.opts + parameter.secondary_opts) + f" {name}" * (not parameter.is_flag)
    default = parameter.show_default if isinstance(parameter.show_default, str) else parameter.default
    return word, parameter.help + (f" Default: {default}." if default else "")


def usage(parameters: list[Any]) -> list[str]:
    """The arguments, and the options that must be given."""
    shown = (each for each in parameters if each.required or each.param_type_name == "argument")
    return [describe(each)[0] if each.required else f"[{describe(each)[0]}]" for each in shown]


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*usage(self.params), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Arguments and options"):
            formatter.write_dl(list(map(describe, self.get_params(ctx))))
