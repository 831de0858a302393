"""The test suites that are run, and where each comes from."""

from dataclasses import dataclass

import django


@dataclass(frozen=True)
class Suite:
    name: str
    # A requirement whose sdist has the tests, or with `in_debian` the name of a Debian source package.
    source: str
    # The folder of the source that goes on the import path, and the tests below it. Each path gets a process.
    root: str
    paths: tuple[str, ...]
    settings: str
    in_debian: bool = False
    # Installed for this suite alone, without their dependencies, and imported in preference to the source.
    needs: tuple[str, ...] = ()
    # A file of the source that sets Django up in its own way, and is emptied.
    emptied: str = ""
    # A function that inserts the rows which all of the tests expect.
    seed: str = ""
    # A run in which fewer of the reads are hits has shown too little, and fails.
    min_hits: float = 0.0


DJANGO_MODULES = """
    aggregation aggregation_regress annotations async basic bulk_create composite_pk constraints
    contenttypes_tests custom_columns custom_lookups custom_managers custom_methods custom_pk datatypes dates
    datetimes db_functions defer defer_regress delete delete_regress distinct_on_fields empty expressions
    expressions_case expressions_window extra_regress field_defaults field_subclassing filtered_relation
    force_insert_update foreign_object from_db_value generic_relations generic_relations_regress
    get_earliest_or_latest get_object_or_404 get_or_create known_related_objects lookup m2m_and_m2o
    m2m_intermediary m2m_multiple m2m_recursive m2m_regress m2m_signals m2m_through m2m_through_regress
    m2o_recursive managers_regress many_to_many many_to_one many_to_one_null model_fields model_forms
    model_formsets model_inheritance model_inheritance_regress model_regress multiple_database
    mutually_referential nested_foreign_keys null_fk null_fk_ordering null_queries one_to_one or_lookups
    order_with_respect_to ordering pagination prefetch_related proxy_models queries queryset_pickle raw_query
    reserved_names reverse_lookup save_delete_hooks select_for_update select_related select_related_onetoone
    select_related_regress signals string_lookup timezones transaction_hooks transactions unmanaged_models
    update update_only_fields validation xor_lookups
"""

_SUITES = [
    Suite(
        "django",
        f"Django=={django.__version__}",
        root="tests",
        paths=tuple(DJANGO_MODULES.split()),
        settings="conformance.django_settings",
        min_hits=0.4,
    ),
    # The sdists of the next four have no tests. Debian's source packages do, for an older release.
    Suite(
        "cte",
        "django-cte",
        in_debian=True,
        root=".",
        paths=("tests",),
        settings="tests.settings",
        needs=("django-cte==5.0.1",),
        emptied="tests/__init__.py",
        seed="tests.django_setup.setup_data",
    ),
    Suite(
        "polymorphic",
        "django-polymorphic",
        in_debian=True,
        root=".",
        paths=("polymorphic/tests",),
        settings="polymorphic_test_settings",
        needs=("dj-database-url==3.0.1",),
        min_hits=0.3,
    ),
    Suite(
        "taggit",
        "django-taggit",
        in_debian=True,
        root=".",
        paths=("tests",),
        settings="tests.settings",
        needs=("django-taggit==7.0.0",),
        min_hits=0.3,
    ),
    Suite(
        "tree-queries",
        "python-django-tree-queries",
        in_debian=True,
        root="tests",
        paths=("testapp",),
        settings="testapp.settings",
        needs=("django-tree-queries==0.28.0",),
    ),
    Suite(
        "model-utils",
        "django-model-utils==5.0.0",
        root=".",
        paths=("tests",),
        settings="tests.settings",
        needs=("time-machine==2.19.0",),
        min_hits=0.3,
    ),
    Suite(
        "queryable-properties",
        "django-queryable-properties==1.13.0",
        root=".",
        paths=("tests",),
        settings="tests.settings",
        needs=("mock==5.2.0", "six==1.17.0"),
    ),
    Suite(
        "safedelete",
        "django-safedelete==1.5.0",
        root=".",
        paths=("safedelete/tests",),
        settings="safedelete.tests.settings",
    ),
    Suite(
        "treebeard",
        "django-treebeard==7.0.3",
        root=".",
        paths=("tests/test_treebeard.py",),
        settings="tests.settings",
        # Seven of its reads in ten are never served: they lock, refresh, or run in a transaction.
        min_hits=0.2,
    ),
]
SUITES = {suite.name: suite for suite in _SUITES}

# What CI runs.
QUICK = (
    *("django:aggregation", "django:custom_managers", "django:m2m_through", "django:many_to_many"),
    *("cte", "tree-queries", "safedelete"),
)
