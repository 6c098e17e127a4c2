"""What an upgrade has changed: in the API's answers, and in the database, read without Turnlens."""

from fnmatch import fnmatch

import psycopg
import pytest
from psycopg import sql

REBUILT = (
    "auth_permission.*",
    "django_content_type.*",
    "django_migrations.*",
    "kombu_*",
    "transcripts_searchtext.*",
    "transcripts_unindexed.*",
)
"""The columns of Django's own records, of the broker and of the search index, which hold nobody's work."""

_COLUMNS = """
SELECT relname, array_agg(attname::text), array_agg(attname::text ORDER BY attnum) FILTER (WHERE is_key)
FROM (
    SELECT relname, attname, attnum, attnum = ANY(indkey) AS is_key
    FROM pg_class JOIN pg_index ON indrelid = pg_class.oid JOIN pg_attribute ON attrelid = pg_class.oid
    WHERE relnamespace = 'public'::regnamespace AND indisprimary AND attnum > 0 AND NOT attisdropped
) columns GROUP BY relname
"""


def lost(then, now, place=""):
    """The places at which `now` no longer says what `then` did. It may have more keys."""
    if isinstance(then, dict) and isinstance(now, dict):
        return [one for key in then for one in lost(then[key], now.get(key, ...), f"{place}/{key}")]
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        pairs = enumerate(zip(then, now, strict=True))
        return [one for index, pair in pairs for one in lost(*pair, f"{place}/{index}")]
    return [] if now == (pytest.approx(then) if isinstance(then, float) else then) else [place]


def column_digests(url):
    """By `table.column`, a sum of hashes of each row's key and value. It is None in an empty table."""
    digests = {}
    with psycopg.connect(url) as database:
        for table, columns, keys in database.execute(_COLUMNS).fetchall():
            rows = (sql.SQL(", ").join(map(sql.Identifier, [*keys, one])) for one in columns)
            sums = sql.SQL(", ").join(map(sql.SQL("sum(hashtextextended(ROW({})::text, 0))").format, rows))
            found = database.execute(sql.SQL("SELECT {} FROM {}").format(sums, sql.Identifier(table)))
            digests |= {f"{table}.{one}": total for one, total in zip(columns, found.fetchone(), strict=True)}
    return digests


def changed_columns(then, now, but=REBUILT):
    """The columns that have lost, gained or changed a value, apart from those that match a pattern."""
    changed = (name for name, digest in then.items() if now.get(name) != digest)
    return sorted(name for name in changed if not any(fnmatch(name, pattern) for pattern in but))
