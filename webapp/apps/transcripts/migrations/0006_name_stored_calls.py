"""Gives stored calls their command and phase. Each batch commits, so a start that is cut short goes on later."""

import sys
import time
from typing import Any

from django.db import migrations

from webapp.common.migrating import command_and_phase

_BATCH = 2000
_READ = """
SELECT id, name, left(arguments, 20000) FROM transcripts_toolcall WHERE id > %s AND phase = '' ORDER BY id LIMIT %s
"""
_WRITE = """
UPDATE transcripts_toolcall c SET command = named.command, phase = named.phase
FROM unnest(%s::bigint[], %s::text[], %s::text[]) named (id, command, phase) WHERE c.id = named.id
"""


def name_calls(apps: Any, editor: Any) -> None:
    with editor.connection.cursor() as cursor:
        cursor.execute("SELECT count(*) FROM transcripts_toolcall WHERE phase = ''")
        (total,), done, last, began = cursor.fetchone(), 0, 0, time.monotonic()
        while True:
            cursor.execute(_READ, [last, _BATCH])
            if not (rows := cursor.fetchall()):
                return
            named = [command_and_phase(name, arguments) for _, name, arguments in rows]
            commands, phases = map(list, zip(*named, strict=True))
            cursor.execute(_WRITE, [[row[0] for row in rows], commands, phases])
            done, last = done + len(rows), rows[-1][0]
            if done % (100 * _BATCH) == 5 * _BATCH:
                minutes = (time.monotonic() - began) * (total - done) / done / 60
                print(f"Naming {total:,} stored tool calls: about {minutes:.0f} min left.", file=sys.stderr)


class Migration(migrations.Migration):
    atomic = False
    dependencies = [("transcripts", "0005_commands")]

    operations = [migrations.RunPython(name_calls)]
