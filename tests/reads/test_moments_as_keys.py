from datetime import UTC, datetime

from tests.helpers import runtime
from tests.reads.zoo.models import Tick


def test_unpin_tells_rows_apart_by_a_key_that_is_a_moment(settings):
    settings.TIME_ZONE = "Asia/Tokyo"
    first, second = (Tick.objects.create(at=datetime(2024, 1, 1, hour, tzinfo=UTC)).pk for hour in (1, 2))
    assert Tick.objects.pin() == 2
    assert Tick.objects.filter(pk=first).unpin() == 1
    assert len(runtime().pins.all()) == Tick.objects.filter(pk=second).unpin() == 1
