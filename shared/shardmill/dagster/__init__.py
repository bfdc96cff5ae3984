"""Shardmill in a Dagster project: `definitions` in Python, or `RecipeComponent` in a `defs.yaml`."""

from shardmill.dagster.component import RecipeComponent
from shardmill.dagster.factory import definitions

__all__ = ["RecipeComponent", "definitions"]
