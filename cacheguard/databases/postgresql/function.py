"""The function that a PostgreSQL table's triggers call for each row, and the condition on which they do.

A trigger that fails, or that finds a large backlog which no audit reads, *falls silent*: it sets a sequence
to 0, which every session sees whatever its snapshot. A silent writer holds a shared advisory lock. The next
audit that can have that lock alone wakes the triggers, and invalidates every table.
"""

from cacheguard.databases.base.metadata import RECORDS, WATCHES
from cacheguard.databases.base.triggers import MAX_KEYS, MAX_LISTED

# The sequence. Its upper 32 bits change with each waking, and the lower ones are the time of a recent audit.
LISTENING = "cacheguard_listening"
# The triggers fall silent once the records fill this many pages of 8 kB, if no audit came for this many
# seconds.
MAX_PAGES, UNHEARD = 4096, 60
# Advisory locks. Marked writes share the first, and a cache that takes the database over waits for them.
CLAIM_LOCK, SILENCE_LOCK = int.from_bytes(b"cachegrd"), int.from_bytes(b"cachegrs")
# Settings that last as long as the transaction: its records, and those that stand for whole tables.
LISTED, LISTED_WHOLE = "cacheguard.listed", "cacheguard.listed_whole"
PROVING = "cacheguard.proving"
# The argument of a tenant's triggers. Only with it does the function say which schema was written.
TENANT = "tenant"
# Random, so that it can't meet an id from a dump or a publisher. nextval() would change the writer's
# lastval().
NEW_ID = f"uuid_hash_extended(gen_random_uuid(), 0) & {2**63 - 1}"
NOW = "date_part('epoch', clock_timestamp())::bigint"

_FULL = MAX_KEYS + 2
# This setting gains a digit for each row, which is 0 unless another trigger or a cascade wrote it. The
# function replaces the digits by "m" if the statement is marked, and by nothing otherwise.
_ROWS = "'cacheguard.rows_{layout}'"

# PostgreSQL notes a statement's rows in memory until its end, so only the first ones are let through. Inserts
# go without this, which would double their cost. Only built-in functions may be named: the writer needs
# EXECUTE.
WHEN = f"""length(set_config({_ROWS},
  left(concat(pg_trigger_depth(), current_setting({_ROWS}, true)), {_FULL}), true)) < {_FULL}"""

HEAD = "RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp"

_INSERT = f"INSERT INTO {{home}}.{RECORDS} (id, root, layout, payload, origin)"
_FALL_SILENT = f"""IF place >= '({MAX_PAGES},0)' THEN
        PERFORM setval({{sequence}}, 0)
        WHERE coalesce(pg_sequence_last_value({{sequence}}), 1) & {2**32 - 1} < {NOW} - {UNHEARD};
      END IF"""

# Every expression is prepared anew in each transaction. So the commonest outside write, a lone INSERT, gets a
# short way through.
_FIRST_INSERT = f"""BEGIN
    IF TG_OP = 'INSERT' AND (current_setting('{LISTED}', true) <> '') IS NOT true
      AND strpos(current_query(), '/*cacheguard:') = 0
      AND pg_sequence_last_value({{sequence}}) IS DISTINCT FROM 0
    THEN
      {_INSERT}
      VALUES (hashfloat8extended(date_part('epoch', clock_timestamp()), txid_current()),
        {{root}}, '{{layout}}', {{insert}}, txid_current())
      RETURNING set_config('{LISTED}', concat('[', id, {{names}}, to_json(payload), '],'), true), ctid
      INTO ignored, place;
      {_FALL_SILENT};
      RETURN NULL;
    END IF;
  EXCEPTION WHEN OTHERS THEN NULL;
  END"""

# A statement's text may be long, so it is searched once. Under a snapshot, a watch with an xmax may have been
# replaced since.
_PASS_IF_MARKED = f"""queued := current_setting({_ROWS}, true);
  IF TG_OP = 'INSERT' THEN
    statement := concat('{{layout}}', statement_timestamp(), pg_trigger_depth());
    IF statement IS DISTINCT FROM current_setting('cacheguard.statement', true) THEN
      ignored := set_config('cacheguard.statement', statement, true);
      queued := concat(pg_trigger_depth() - 1, queued);
    END IF;
  END IF;
  IF queued = 'm' AND TG_LEVEL = 'ROW' THEN RETURN NULL; END IF;
  IF queued <> '' THEN
    IF TG_LEVEL = 'ROW' AND rtrim(queued, '0m') = ''
      AND strpos(current_query(), '/*cacheguard:{{layout}}') > 0
    THEN BEGIN
      IF pg_try_advisory_xact_lock_shared({CLAIM_LOCK}) THEN
        SELECT set_config({_ROWS}, 'm', true) INTO ignored
        FROM {{home}}.{WATCHES} WHERE name = {{name}} AND accepts_marks
        AND strpos(current_query(), '/*cacheguard:{{layout}}:' || cache_id || '*/') > 0
        AND (xmax = 0 OR current_setting('transaction_isolation') = 'read committed');
        IF FOUND THEN RETURN NULL; END IF;
      END IF;
    EXCEPTION WHEN OTHERS THEN NULL;
    END; END IF;
    ignored := set_config({_ROWS}, '', true);
  END IF"""

_DESCRIBE = f"""IF strpos(current_setting('{LISTED_WHOLE}', true), '"{{layout}}"') > 0 THEN
    RETURN NULL;
  END IF;
  BEGIN
    IF length(queued) >= {_FULL} OR octet_length(current_setting('{LISTED}', true)) > {MAX_LISTED} THEN NULL;
    ELSIF TG_OP = 'INSERT' THEN change := {{insert}};
    ELSIF TG_OP = 'UPDATE' THEN change := {{update}};
    ELSIF TG_OP = 'DELETE' THEN change := {{delete}};
    END IF;
  EXCEPTION WHEN OTHERS THEN NULL;  -- as when a column has been renamed or dropped
  END;
  number := {NEW_ID};
  list := CASE WHEN change IS NULL THEN '{LISTED_WHOLE}' ELSE '{LISTED}' END;
  ignored := set_config(list,
    concat(current_setting(list, true),
      '[', number, {{names}}, coalesce(to_json(change), 'null'), '],'), true)"""

# An INSERT inside an EXCEPTION block uses up a subtransaction. Once one has succeeded, the table is locked
# against DDL, and the transaction's others do without.
_RECORD = f"""BEGIN
    IF pg_sequence_last_value({{sequence}}) = 0 AND current_setting('{PROVING}', true) IS DISTINCT FROM 'on'
    THEN
      IF pg_try_advisory_xact_lock_shared({SILENCE_LOCK}) AND pg_sequence_last_value({{sequence}}) = 0 THEN
        RETURN NULL;
      END IF;
    END IF;
    IF current_setting('cacheguard.has_inserted', true) IS DISTINCT FROM 'on' THEN
      {_INSERT}
      VALUES (number, {{root}}, '{{layout}}', change, txid_current())
      RETURNING set_config('cacheguard.has_inserted', 'on', true), ctid INTO ignored, place;
      {_FALL_SILENT};
      RETURN NULL;
    END IF;
  EXCEPTION WHEN OTHERS THEN
    IF current_setting('{PROVING}', true) = 'on' THEN RAISE; END IF;
    BEGIN
      PERFORM pg_advisory_xact_lock_shared({SILENCE_LOCK});
      PERFORM setval({{sequence}}, 0);
    EXCEPTION WHEN OTHERS THEN NULL;  -- the catalogue shows this to the audit
    END;
    RETURN NULL;
  END;
  {_INSERT}
  VALUES (number, {{root}}, '{{layout}}', change, txid_current())"""

BODY = f"""
DECLARE
  queued text; statement text; change text; list text; ignored text; number bigint; place tid;
BEGIN
  {_FIRST_INSERT};
  {_PASS_IF_MARKED};
  {_DESCRIBE};
  {_RECORD};
  RETURN NULL;
END
"""
