"""The options of the `url` filter."""

from typing import Self

from pydantic import Field, model_validator

from shardmill.base.models import Model
from shardmill.recipe.fields import Strings


class Url(Model):
    block: Strings = Field(
        (),
        description="Local files with a domain on each line, or hosts files. These domains and their subdomains are "
        "dropped.",
    )
    allow: Strings = Field(
        (),
        description="Files of the same kind, whose domains are the only ones kept. `block` wins over `allow`.",
    )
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
