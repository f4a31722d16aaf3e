"""Finds the categories that sites have in common, so that no other name has to leave a site.

A category that only one site has may be a person's name. So the server asks the sites about their
columns in up to three steps, and skips those that have nothing to ask:

    1. kinds    Each site says which of its columns hold categories.
    2. hashes   For those that no site takes for an identifier, each site sends a salted hash of
                every category that five of its rows have.
    3. names    Each site names the categories whose hashes another site has sent too.

The target's classes and the columns in --categorical are named in the first step. The hashes hide
nothing that the server can guess, since it knows the salt.
"""

import hashlib
import json
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..messages import ColumnOutline, Outline, OutlineRequest
from .cell_syntax import normalize_key
from .schema import category_key
from .site_summary import HASH_LENGTH, SiteSummary, sort_in_blocks

# A run's only site has none to compare with, and names this many of a column's categories.
MAX_NAMES_OF_SINGLE_SITE = 10
SALT_BYTES = 16


# At a site


def unmatched_name_limit(num_sites: int) -> int:
    """Return how many category names of a column a site may send without a match elsewhere.

    Normally a site sends a category's name only if another site has it too, since it could
    otherwise be a person's name. The limit is therefore 0, unless the run has a single site.
    """
    return MAX_NAMES_OF_SINGLE_SITE if num_sites == 1 else 0


def answer_outline_request(
    summary: SiteSummary, request: OutlineRequest, name_limit: int
) -> Outline:
    """Return a site's list of columns, with the category hashes or names that the server asks for.

    The answer never holds a value of an identifier column, or a category with fewer than five rows.
    Normally a category is named only if the request lists its hash as shared between sites. If
    `name_limit` is above 0, the site instead names up to that many of each column's most frequent
    categories, and sends no hashes.
    """
    hashed_keys = set(map(normalize_key, request.hashed_columns)) if request.salt else set()
    shared = set(request.shared_hashes)
    columns = []
    for column in summary.outline.columns:
        key = normalize_key(column.name)
        names = summary.withheld_names.get(key, [])
        if names and name_limit:
            sent = names[:name_limit]
            column = replace(column, categories=sort_in_blocks(sent), withholds_names=sent != names)
        elif names and key in hashed_keys:
            hashes = {name: hash_category(request.salt, key, name) for name in names}
            sent = [name for name in names if hashes[name] in shared]
            column = replace(
                column,
                categories=sort_in_blocks(sent),
                hashes=sorted(set(hashes.values())),  # The order must not tell the frequency.
                withholds_names=sent != names,
            )
        columns.append(column)
    return replace(summary.outline, columns=columns)


def hash_category(salt: bytes, column_key: str, name: str) -> str:
    """Return a category's salted hash, which is the same for spellings such as Yes and yes."""
    content = json.dumps([salt.hex(), column_key, category_key(name)])
    return hashlib.sha256(content.encode()).hexdigest()[:HASH_LENGTH]


# At the server


def next_outline_requests(
    requests: Sequence[OutlineRequest], outlines: Sequence[Outline]
) -> list[OutlineRequest]:
    """Return the server's next request to each site in the search for shared category names.

    The requests follow from the previous ones and the sites' answers. The list is empty when
    nothing is left to ask.
    """
    if not requests[0].salt:
        keys = _columns_to_compare(settle_kinds(outlines))
        request = OutlineRequest(secrets.token_bytes(SALT_BYTES), keys)
        return [request] * len(outlines) if keys else []
    if any(request.shared_hashes for request in requests):
        return []
    shared: set[str] = set()
    for columns in _by_column(outlines).values():
        counts = Counter(value for column in columns for value in set(column.hashes))
        shared.update(value for value, num_sites in counts.items() if num_sites > 1)
    if not shared:
        return []
    # A site is sent only its own hashes, so it cannot test guesses against those of the others.
    return [
        replace(request, shared_hashes=[value for value in _hashes(outline) if value in shared])
        for request, outline in zip(requests, outlines, strict=True)
    ]


def settle_kinds(outlines: Sequence[Outline]) -> list[Outline]:
    """Correct the column types that a site has misjudged only because it has few rows.

    At a small site, 40 diagnoses look like free text and 25 different ages like row numbers. If
    other sites have recognized the column, the small site's becomes "sparse", the type for too few
    values. That site still reveals none of its values.
    """
    largest: dict[tuple[str, str], int] = {}  # The most rows of a site, by column and kind.
    for outline in outlines:
        for column in outline.columns:
            verdict = normalize_key(column.name), column.kind
            largest[verdict] = max(largest.get(verdict, 0), outline.rows)

    def settle(column: ColumnOutline) -> ColumnOutline:
        key = normalize_key(column.name)
        usable = max(largest.get((key, kind), 0) for kind in ("number", "category"))
        if column.kind == "unclear":
            return replace(
                column, kind="sparse" if usable > largest[key, "unclear"] else "identifier"
            )
        if (
            column.kind == "text"
            and (key, "category") in largest
            and (key, "number") not in largest
        ):
            return replace(column, kind="sparse")
        return column

    return [replace(outline, columns=list(map(settle, outline.columns))) for outline in outlines]


def _columns_to_compare(outlines: Sequence[Outline]) -> list[str]:
    """Return the columns in which the sites should look for shared categories, by hashing names.

    A column qualifies if every site reports it as categorical, or as having too few values to tell.
    At least two sites must also have category names in it that they have not yet sent.
    """
    return [
        key
        for key, columns in _by_column(outlines).items()
        if len(columns) == len(outlines)
        and all(column.kind in ("category", "sparse") for column in columns)
        and sum(column.withholds_names for column in columns) > 1
    ]


def _by_column(outlines: Sequence[Outline]) -> dict[str, list[ColumnOutline]]:
    columns: dict[str, list[ColumnOutline]] = {}
    for outline in outlines:
        for column in outline.columns:
            columns.setdefault(normalize_key(column.name), []).append(column)
    return columns


def _hashes(outline: Outline) -> list[str]:
    return [value for column in outline.columns for value in column.hashes]
