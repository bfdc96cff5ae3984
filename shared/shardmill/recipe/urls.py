"""The options of the `url` filter."""

from typing import Self

from pydantic import Field, model_validator

from shardmill.base.models import Model
from shardmill.recipe.fields import Strings


class Url(Model):
    block: Strings = Field((), description="Files with a domain on each line. These and their subdomains go.")
    allow: Strings = Field((), description="Likewise, but only these stay. `block` wins over it.")
    column: str | None = Field(
        None, description="The column with the URL. Default: `url`, `metadata.url` or `meta.url`."
    )

    @model_validator(mode="after")
    def _has_a_list(self) -> Self:
        if not (self.block or self.allow):
            raise ValueError(
                "give `block` or `allow`, with the name of a file that has a domain on each line"
            )
        return self
