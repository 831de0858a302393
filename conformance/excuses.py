"""The differences that are accepted: each is one statement of one test, with its reason."""

from typing import NamedTuple

from conformance.records import Failure


class Excuse(NamedTuple):
    # The end of the test's id, and a part of the statement that fails.
    test: str
    statement: str


EXCUSES = {
    "It looks at the joins that compiling leaves in a query, and a hit compiles nothing.": [
        Excuse("Queries1Tests::test_tickets_2076_7256", "len(qs.query.alias_map)"),
    ],
    "It counts the calls of the function that reads a cursor, and a hit has no cursor.": [
        Excuse("QuerySetIteratorTests::test_default_iterator_chunk_size", "cursor_iter_mock.call_count"),
    ],
    "It reads the SQL of a write, which on PostgreSQL is extended to return what it changed.": [
        Excuse("CompositePKUpdateTests::test_save_user", "sql.count("),
        Excuse("CompositePKUpdateTests::test_update_fields_deferred", "sql.count("),
        Excuse("DeleteTests::test_self_reference_with_through_m2m_at_second_level", "sql.count("),
        Excuse("::test_update_only_defaults_and_pre_save_fields_when_local_fields", "len(update_sqls)"),
    ],
    "It takes a feature away from the database in mid-run, after the same query has been compiled.": [
        Excuse("FallbackTests::test_outer_ref_pk_filter_on_pk_comparison_unsupported", "NotSupportedError"),
    ],
    "get_or_create() of a row that is missing, and not cached, runs its SELECT twice.": [
        Excuse("TestCase::test_add_queries", "assertNumQueries(queries, apple.tags.add"),
    ],
}


def reason_for(test: str, failure: Failure) -> str:
    """Return why this failure is accepted, or "" if it isn't."""
    for reason, excuses in EXCUSES.items():
        if any(test.endswith(each.test) and each.statement in failure.statement for each in excuses):
            return reason
    return ""
