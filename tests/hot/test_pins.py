import pytest

from tests.app.models import Tag
from tests.helpers import runtime


@pytest.mark.once
def test_a_deleted_row_can_be_unpinned_by_its_key(configure):
    Tag.objects.bulk_create([Tag("gone"), Tag("kept")])
    assert Tag.objects.pin() == 2
    Tag.objects.filter(pk="gone").delete()
    assert Tag.objects.filter(pk="gone").unpin() == 1
    assert [each.pk for each in runtime().pins.all()] == ["kept"]
