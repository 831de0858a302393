"""What to do about each reason for which a query went to the database."""

MISS, NOT_SERVING = "miss", "not serving"

_FIXES = {
    MISS: "It is served, and these calls were its misses.",
    NOT_SERVING: "Turn serving on for {model}.",
    "model not guarded": 'Guard {culprit}, by listing it in CACHEGUARD["MODELS"].',
    "not a key lookup": "Turn on `queries` for {model}.",
}


def fix_for(reason: str, model: str, culprit: str) -> str:
    return _FIXES.get(reason, "").format(model=model, culprit=culprit or model)
