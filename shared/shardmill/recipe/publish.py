"""Where a release is published, and what its card says."""

import re
from typing import Literal

from pydantic import Field, field_validator

from shardmill.base.display import nearest
from shardmill.base.models import Model
from shardmill.recipe.fields import Strings

# The Hub refuses a card with any other id.
LICENSES = frozenset(
    """
    afl-3.0 agpl-3.0 apache-2.0 apple-amlr apple-ascl artistic-2.0 bigcode-openrail-m bigscience-bloom-rail-1.0
    bigscience-openrail-m bsd bsd-2-clause bsd-3-clause bsd-3-clause-clear bsl-1.0 c-uda cc cc-by-2.0 cc-by-2.5
    cc-by-3.0 cc-by-4.0 cc-by-nc-2.0 cc-by-nc-3.0 cc-by-nc-4.0 cc-by-nc-nd-3.0 cc-by-nc-nd-4.0 cc-by-nc-sa-2.0
    cc-by-nc-sa-3.0 cc-by-nc-sa-4.0 cc-by-nd-4.0 cc-by-sa-3.0 cc-by-sa-4.0 cc0-1.0 cdla-permissive-1.0
    cdla-permissive-2.0 cdla-sharing-1.0 creativeml-openrail-m deepfloyd-if-license ecl-2.0 epl-1.0 epl-2.0
    etalab-2.0 eupl-1.1 eupl-1.2 fair-noncommercial-research-license gemma gfdl gpl gpl-2.0 gpl-3.0
    grok2-community h-research intel-research isc lgpl lgpl-2.1 lgpl-3.0 lgpl-lr llama2 llama3 llama3.1 llama3.2
    llama3.3 llama4 lppl-1.3c mit mpl-2.0 ms-pl ncsa odbl odc-by ofl-1.1 openmdw-1.0 openrail openrail++ osl-3.0
    other pddl postgresql unknown unlicense wtfpl zlib
    """.split()  # noqa: SIM905
)
HubHistory = Literal["squash", "keep"]
_PART = r"\w([\w.-]{0,94}\w)?"


def is_repo_name(name: str) -> bool:
    return bool(re.fullmatch(f"{_PART}/{_PART}", name, re.ASCII)) and not re.search(r"--|\.\.|\.git$", name)


def is_url(text: str) -> bool:
    """`simplecache::s3://bucket` is one too."""
    return bool(re.match(r"([a-z][\w+.-]*::)*[a-z][\w+.-]+://", text, re.ASCII | re.IGNORECASE))


def shown_url(url: str) -> str:
    """Without a user, password or query, any of which may be a secret."""
    scheme, _, rest = url.partition("://")
    if not rest.startswith("/"):
        # A password may hold an unescaped `/` or `?`, and a signature an `@`.
        has_password = re.match(r"[^/?]*:", rest)
        rest = (rest if has_password else rest.partition("?")[0]).rpartition("@")[2]
    return f"{scheme}://{rest.partition('?')[0].partition('::')[0]}".removesuffix("/")


class PublishSpec(Model):
    repo: str | None = Field(None, description="`owner/name` on the Hub.")
    url: str | None = Field(
        None,
        repr=False,
        description="An fsspec URL such as `s3://bucket/name`, beside or in place of `repo`.",
    )
    private: bool = Field(
        True, description="Whether a new repo is private. A public repo is refused unless this is `false`."
    )
    hub_history: HubHistory | None = Field(
        None,
        description="What becomes of a repo's earlier commits when they hold removed or withheld data: `squash` "
        "or `keep`. Without it, `publish` stops and asks.",
    )
    license: str = Field(
        "other",
        description="One of the Hub's licence ids. For other terms, keep `other` and state them on each source.",
    )
    language: Strings = Field((), description="ISO 639 codes, `code` or `multilingual`, for the card.")
    tags: Strings = Field((), description="Tags, for the card.")

    @property
    def destinations(self) -> tuple[str, ...]:
        """Their names, which are safe to show. Nothing is published if there is none."""
        return tuple(filter(None, [self.repo, self.url and shown_url(self.url)]))

    @field_validator("url")
    @classmethod
    def _url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        scheme, _, rest = url.partition("://")
        if not is_url(url) or not rest.strip("/") or not url.isprintable():
            raise ValueError("write a URL such as `s3://bucket/name`, or `file:///mnt/name` for a folder")
        if scheme.lower() in ("hf", "http", "https") and not rest.startswith("buckets/"):
            raise ValueError(
                "name a Hub repo in `publish.repo`, and a bucket by its own protocol, as in `s3://bucket/name`"
            )
        return url

    @field_validator("repo")
    @classmethod
    def _repo(cls, repo: str | None) -> str | None:
        if repo is not None and not is_repo_name(repo):
            if is_url(repo):
                raise ValueError("write a Hub repo as `owner/name`, and any other place in `publish.url`")
            # The value is not shown: a token pasted into the wrong variable must not reach a log.
            raise ValueError("write the repo as `owner/name`, in letters, digits and single `-`, `_` or `.`")
        return repo

    @field_validator("license")
    @classmethod
    def _license(cls, name: str) -> str:
        if name.lower() not in LICENSES:
            raise ValueError(
                f"the Hub has no licence id {name!r}.{nearest(name, LICENSES)} For terms that it does not list, "
                "use `other` and state them in each source's `license`"
            )
        return name.lower()

    @field_validator("language")
    @classmethod
    def _language(cls, codes: tuple[str, ...]) -> tuple[str, ...]:
        for code in codes:
            if not re.fullmatch(r"[a-z]{2,3}|code|multilingual", code):
                raise ValueError(
                    f"{code!r} is not an ISO 639 code such as `en`, nor `code` or `multilingual`"
                )
        return codes
