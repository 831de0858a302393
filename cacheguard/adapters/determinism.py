"""The allowlist of expressions whose SQL gives the same answer for the same rows.

They are listed by name, so that whatever a future Django adds goes to the database until it is listed here.
"""

from contextlib import suppress
from functools import cache, lru_cache

from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.utils.module_loading import import_string

from cacheguard import conf
from cacheguard.core.errors import Bypass
from cacheguard.reasons import Reason
from cacheguard.schema.stock import MAX_CLASSES, foreign_methods, is_djangos, is_stock

_DETERMINISTIC = frozenset(
    """
    BaseTable Join FilteredRelation NothingNode WhereNode PositionRef

    Case Col ColPairs CombinedExpression DurationExpression Exists ExpressionList ExpressionWrapper
    JSONNull NegatedExpression OrderBy OrderByList Ref RowRange Star Subquery TemporalSubtraction Value
    ValueRange When Window

    AggregateFilter AggregateOrderBy Avg BitAnd BitOr BitXor Count Max Min StdDev StringAgg
    StringAggDelimiter Sum Variance CumeDist DenseRank FirstValue Lag LastValue Lead NthValue Ntile
    PercentRank Rank RowNumber

    Contains EndsWith Exact GreaterThan GreaterThanOrEqual IContains IEndsWith IExact In IRegex IsNull
    IStartsWith LessThan LessThanOrEqual Range Regex StartsWith IntegerFieldExact IntegerGreaterThan
    IntegerGreaterThanOrEqual IntegerLessThan IntegerLessThanOrEqual UUIDContains UUIDEndsWith
    UUIDIContains UUIDIEndsWith UUIDIExact UUIDIStartsWith UUIDStartsWith YearExact YearGt YearGte YearLt
    YearLte RelatedExact RelatedGreaterThan RelatedGreaterThanOrEqual RelatedIn RelatedIsNull
    RelatedLessThan RelatedLessThanOrEqual Tuple TupleExact TupleGreaterThan TupleGreaterThanOrEqual
    TupleIn TupleIsNull TupleLessThan TupleLessThanOrEqual

    ContainedBy DataContains HasAnyKeys HasKey HasKeyOrArrayIndex HasKeys JSONArray JSONExact
    JSONIContains JSONIn JSONObject KeyTextTransform KeyTransform KeyTransformEndsWith KeyTransformExact
    KeyTransformGt KeyTransformGte KeyTransformIContains KeyTransformIEndsWith KeyTransformIExact
    KeyTransformIn KeyTransformIRegex KeyTransformIsNull KeyTransformIStartsWith KeyTransformLt
    KeyTransformLte KeyTransformRegex KeyTransformStartsWith

    Cast Coalesce Collate Greatest Least NullIf Extract ExtractDay ExtractHour ExtractIsoWeekDay
    ExtractIsoYear ExtractMinute ExtractMonth ExtractQuarter ExtractSecond ExtractWeek ExtractWeekDay
    ExtractYear Trunc TruncDate TruncDay TruncHour TruncMinute TruncMonth TruncQuarter TruncSecond
    TruncTime TruncWeek TruncYear Abs ACos ASin ATan ATan2 Ceil Cos Cot Degrees Exp Floor Ln Log Mod Pi
    Power Radians Round Sign Sin Sqrt Tan Chr Concat ConcatPair Left Length Lower LPad LTrim MD5 Ord
    Repeat Replace Reverse Right RPad RTrim SHA1 SHA224 SHA256 SHA384 SHA512 StrIndex Substr Trim Upper

    ArrayAgg ArrayContainedBy ArrayContains ArrayExact ArrayInLookup ArrayLenTransform ArrayOverlap
    ArraySubquery BoolAnd BoolOr IndexTransform JSONBAgg KeysTransform Overlap SliceTransform
    ValuesTransform Corr CovarPop RegrAvgX RegrAvgY RegrCount RegrIntercept RegrR2 RegrSlope RegrSXX
    RegrSXY RegrSYY AdjacentToLookup DateTimeRangeContains FullGreaterThan FullyLessThan IsEmpty
    LowerInclusive LowerInfinite NotGreaterThan NotLessThan RangeContainedBy RangeContains RangeEndsWith
    RangeStartsWith UpperInclusive UpperInfinite
    """.split()
)
# Methods of a query or its compiler that have done their work by the time that we are asked for its rows.
ALREADY_RUN = frozenset(
    """
    _add_q add_annotation add_filter add_ordering add_q build_filter build_lookup execute_sql get_aggregation
    get_count has_results set_values
    """.split()
)
_VOLATILE = frozenset({"AnyValue", "Now", "Random", "RandomUUID", "TransactionNow", "UUID4", "UUID7"})
_RAW = frozenset({"ExtraWhere", "RawSQL"})
_MODULES = ("django.db.models.", "django.contrib.postgres.")
# What another package's subclass may define without changing the SQL.
_HARMLESS = frozenset({"arity", "bilateral", "lookup_name", "name", "output_field"})
_OWN_SQL = frozenset({"arg_joiner", "function", "template"})
# The functions that `StdDev`, `Variance` and `CovarPop` set on each instance.
_CHOSEN_BY_DJANGO = ("COVAR_POP", "COVAR_SAMP", "STDDEV_POP", "STDDEV_SAMP", "VAR_POP", "VAR_SAMP")


_VENDORS = frozenset({"microsoft", "mysql", "oracle", "postgresql", "sqlite"})

_known_classes: dict[type, bool] = {}


def is_known_class(kind: type) -> bool:
    """Return whether the class is the ORM's, and no code of anyone else's runs for it here.

    A subclass may still set a template, or have a method for a database that the project doesn't use.
    """
    if (is_known := _known_classes.get(kind)) is None:
        unused = {f"as_{vendor}" for vendor in _VENDORS - _vendors_in_use()}
        others = [base for base in kind.__mro__[:-1] if not base.__module__.startswith("django.")]
        data = (
            value
            for base in others
            for name, value in vars(base).items()
            if name[:2] != "__" and name not in unused
        )
        is_known = kind in _vouched_for() or (
            any(base.__module__.startswith(_MODULES) for base in kind.__mro__)
            and foreign_methods(kind) <= unused
            and all(type(value) in (str, int, bool) for value in data)
        )
        if len(_known_classes) < MAX_CLASSES:
            _known_classes[kind] = is_known
    return is_known


def _vendors_in_use() -> set[str]:
    vendors = set()
    for alias in connections:
        with suppress(ImproperlyConfigured):  # an alias that lacks its driver is never used
            vendors.add(connections[alias].vendor)
    return vendors


@cache
def _vouched_for() -> set[object]:
    found = set()
    for path in conf.project().deterministic:
        with suppress(ImportError):  # a system check reports it
            found.add(import_string(path))
    return found


def forget_classes() -> None:
    _known_classes.clear()
    _vouched_for.cache_clear()
    _reason_against.cache_clear()


@lru_cache(maxsize=2000)
def _reason_against(kind: type) -> Reason | None:
    if kind in _vouched_for():
        return None
    if foreign_methods(kind):
        return Reason.UNKNOWN
    for base in kind.__mro__:
        if base.__module__.startswith(_MODULES):
            if base.__name__ in _DETERMINISTIC:
                return None
            if base.__name__ in _RAW:
                return Reason.RAW_SQL
            return Reason.NOT_DETERMINISTIC if base.__name__ in _VOLATILE else Reason.UNKNOWN
        if len(base.__bases__) > 1 or any(name[:2] != "__" and name not in _HARMLESS for name in vars(base)):
            break
    return Reason.UNKNOWN


def refusal_of(node: object) -> Bypass | None:
    """Return why this node, whatever is inside it, keeps its query from being cached."""
    kind: type = type(node)
    reason = _reason_against(kind)
    if reason is None and _has_own_sql(node) and kind not in _vouched_for():
        reason = Reason.UNKNOWN
    return Bypass(reason, f"{kind.__name__}()") if reason else None


def _has_own_sql(node: object) -> bool:
    own = {**vars(node), **getattr(node, "extra", {})}
    if any(name in own and own[name] not in _CHOSEN_BY_DJANGO for name in _OWN_SQL):
        return True
    field = vars(node).get("output_field")
    return field is not None and not is_djangos(
        field, "select_format", "get_placeholder", "get_placeholder_sql"
    )


def require_stock(kind: type) -> None:
    """Refuse a query or a compiler whose class is another package's. It may add anything to the SQL."""
    if not is_stock(kind, but=ALREADY_RUN):
        raise Bypass(Reason.UNSUPPORTED_QUERY, f"{kind.__module__}.{kind.__name__}")
