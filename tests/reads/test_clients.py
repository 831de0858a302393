"""Libraries that people use on their models."""

import pytest
from django.utils import translation
from rest_framework import pagination, serializers, viewsets
from rest_framework.test import APIRequestFactory

from tests.app.models import Book, Shelf
from tests.helpers import cached
from tests.reads.oracle import assert_cached, assert_right, assert_served, plain_django
from tests.reads.zoo.models import Dog, Folder, NestedNode, Note, PathNode, Pet, TranslatedNote

requests = APIRequestFactory()


class Open(viewsets.ModelViewSet):
    authentication_classes = permission_classes = ()


class BookSerializer(serializers.ModelSerializer):
    shelf_name = serializers.CharField(source="shelf.name", read_only=True)

    class Meta:
        model = Book
        fields = ["id", "slug", "stock", "shelf", "shelf_name", "tags"]
        read_only_fields = ["tags"]


class Pages(pagination.PageNumberPagination):
    page_size = 2


class Books(Open):
    queryset = Book.objects.filter(active=True).select_related("shelf").order_by("slug")
    serializer_class = BookSerializer
    pagination_class = Pages


def call(viewset, action, data=None, **kwargs):
    method = {"create": "post", "partial_update": "patch", "destroy": "delete"}.get(action, "get")
    response = viewset.as_view({method: action})(getattr(requests, method)("/", data), **kwargs)
    return response.status_code, response.data


def test_a_rest_framework_viewset_is_served_and_fresh():
    Shelf.objects.create(pk=1, name="top")
    keys = [str(call(Books, "create", {"slug": slug, "shelf": 1})[1]["id"]) for slug in "abc"]
    assert_served(lambda: call(Books, "list", {"page": 2}))
    assert_served(lambda: call(Books, "retrieve", pk=keys[0]))
    assert call(Books, "create", {"slug": "a", "shelf": 2})[1].keys() == {"slug", "shelf"}
    assert call(Books, "retrieve", pk="x")[0] == 404

    call(Books, "partial_update", {"stock": 3}, pk=keys[0])
    assert cached(lambda: call(Books, "retrieve", pk=keys[0]))[1]["stock"] == 3
    call(Books, "destroy", pk=keys[0])
    assert call(Books, "retrieve", pk=keys[0])[0] == 404
    assert [book["slug"] for book in call(Books, "list")[1]["results"]] == ["b", "c"]


class NoteSerializer(serializers.Serializer):
    text = serializers.CharField()


class Notes(Open):
    queryset = TranslatedNote.objects.all()
    serializer_class = NoteSerializer

    def get_queryset(self):
        return super().get_queryset().filter(owner=self.request.GET["owner"])


@pytest.mark.once
def test_a_class_level_queryset_serves_each_request_its_own_language_and_owner():
    Note.objects.create(pk=1, owner=1)
    for language, text in (("de", "hallo"), ("en", "hello")):
        with translation.override(language):
            assert_served(lambda: call(Notes, "retrieve", {"owner": 1}, pk=1))
            assert call(Notes, "retrieve", {"owner": 1}, pk=1) == (200, {"text": text})
            assert call(Notes, "retrieve", {"owner": 2}, pk=1)[0] == 404


def tenant_key(key, prefix, version):
    return f"{translation.get_language()}:{key}"


@pytest.mark.once
def test_a_class_level_queryset_shares_nothing_between_tenants(settings):
    settings.CACHES = {"default": {**settings.CACHES["default"], "KEY_FUNCTION": tenant_key}}
    Book.objects.create(shelf=Shelf.objects.create())
    for tenant in ("de", "en"):
        with translation.override(tenant):
            with pytest.raises(AssertionError):
                cached(lambda: list(Books.queryset.all()))
            assert_cached(lambda: list(Books.queryset.all()))


def test_polymorphic_models_keep_their_real_classes():
    Pet.objects.create(pk=1, name="fish")
    Dog.objects.create(pk=2, name="rex")
    for tricks in (1, 2):
        Dog.objects.update(tricks=tricks)
        assert_served(lambda: Pet.objects.non_polymorphic().get(pk=2))
        assert_served(lambda: Pet.objects.get(pk=1))
        assert_served(lambda: Dog.objects.get(pk=2))
        assert_right(lambda: list(Pet.objects.order_by("pk")))
        assert_served(lambda: Pet.objects.instance_of(Dog).count())
        assert Pet.objects.get(pk=2).tricks == tricks
    Dog.objects.get(pk=2).delete()
    assert [type(pet) for pet in Pet.objects.all()] == [Pet]


def node(model, name):
    return model.objects.get(name=name)


def test_an_mptt_tree_stays_valid_as_nodes_move():
    root = Folder.objects.create(name="root")
    for name in "abc":
        Folder.objects.create(name=name, parent=Folder.objects.get(pk=root.pk))
    for name, target in ("ab", "bc"):
        assert_served(lambda: list(Folder.objects.all()))
        node(Folder, name).move_to(node(Folder, target))
    assert_served(lambda: list(Folder.objects.all()))
    assert [
        (each.name, each.lft, each.rght) for each in node(Folder, "a").get_ancestors(include_self=True)
    ] == [
        ("root", 1, 8),
        ("c", 2, 7),
        ("b", 3, 6),
        ("a", 4, 5),
    ]


@pytest.mark.parametrize("model", [PathNode, NestedNode])
def test_a_treebeard_tree_stays_valid_as_nodes_move(model):
    model.objects.add_root({"name": "root"})
    for name in "abc":
        model.objects.add_child(node(model, "root"), {"name": name})
    for name, target in ("ab", "bc"):
        assert_served(lambda: list(model.objects.all()))
        model.objects.move(node(model, name), node(model, target), "first-child")
    assert_served(lambda: list(model.objects.all()))
    with plain_django():
        assert [(each.name, each.depth) for each in model.objects.all()] == [
            ("root", 1),
            ("c", 2),
            ("b", 3),
            ("a", 4),
        ]
    assert [each.name for each in model.objects.get_ancestors(node(model, "a"))] == ["root", "c", "b"]
