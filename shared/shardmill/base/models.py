"""The base of everything that is read from a user's or a release's file."""

from pathlib import Path
from typing import Annotated, Self

import orjson
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from shardmill.base.errors import ShardmillError


class Model(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, use_attribute_docstrings=False, allow_inf_nan=False
    )

    def but(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class Stored(Model):
    """A JSON file with a format version. A subclass raises the default when it changes shape."""

    format: int = 1

    def to_json(self) -> bytes:
        return json_bytes(self.model_dump(mode="json"))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.parse(path.read_bytes(), path.name)
        except OSError as error:
            raise ShardmillError(f"{path.name} cannot be read: {error.strerror}.") from None

    @classmethod
    def parse(cls, data: bytes, name: str) -> Self:
        try:
            raw = orjson.loads(data)
            version = raw.get("format") if isinstance(raw, dict) else None
            if not isinstance(version, int):
                raise ShardmillError(f"{name} is damaged: it has no format version.")
            if version > cls.model_fields["format"].default:
                raise NewerFormat(f"{name} has format {version}, from a newer Shardmill. Upgrade to open it.")
            return cls.model_validate(raw)
        except orjson.JSONDecodeError as error:
            raise ShardmillError(f"{name} is damaged: {error}.") from None
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise ShardmillError(f"{name} is damaged at {where}: {first['msg']}.") from None


class NewerFormat(ShardmillError):
    """Not damage: the file must be left as it is."""


def json_bytes(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def inside(path: str) -> str:
    """Passes only plain relative POSIX paths, which cannot leave the folder they are joined to."""
    if not path.isprintable() or "\\" in path or not {"", ".", ".."}.isdisjoint(path.split("/")):
        raise ValueError(f"{path!r} is not a plain path inside the release")
    return path


InsidePath = Annotated[str, AfterValidator(inside)]
