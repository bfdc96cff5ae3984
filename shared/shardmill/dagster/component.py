"""A recipe as a Dagster component, so that a `dg` project adds one with a `defs.yaml`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import dagster as dg

from shardmill.dagster.factory import definitions


@dataclass
class RecipeComponent(dg.Component, dg.Resolvable):
    """A Shardmill recipe: its sources, lanes, shards and releases, with their checks, schedule and sensor.

    ```yaml
    type: shardmill.dagster.RecipeComponent
    attributes:
      recipe: recipes/support.yaml
      deps: {tickets: crawl}
    ```
    """

    recipe: Annotated[
        str, dg.Resolver.default(description="A YAML file, beside `defs.yaml` or from the project's root.")
    ]
    deps: Annotated[
        dict[str, str | Sequence[str]] | None,
        dg.Resolver.default(description="By a source's name, the keys of the assets that write its files."),
    ] = None

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        beside = context.path / self.recipe
        return definitions(
            beside if beside.is_file() else self.recipe, self.deps, workspace=context.project_root
        )
