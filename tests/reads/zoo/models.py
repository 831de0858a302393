"""Every kind of model. Installed only for these tests, so that the others have fewer tables to empty."""

from django.contrib.auth.base_user import AbstractBaseUser, BaseUserManager
from django.contrib.contenttypes.fields import GenericForeignKey, GenericRelation
from django.contrib.contenttypes.models import ContentType
from django.contrib.postgres import fields as postgres
from django.contrib.postgres.search import SearchVectorField
from django.db import connection, models
from django.db.models.functions import Now
from django.utils.functional import lazy
from django.utils.translation import get_language
from mptt.managers import TreeManager
from mptt.models import MPTTModel, TreeForeignKey
from polymorphic.managers import PolymorphicManager
from polymorphic.models import PolymorphicModel
from treebeard.mp_tree import MP_Node, MP_NodeManager
from treebeard.ns_tree import NS_Node, NS_NodeManager

from cacheguard import GuardedManager, GuardedQuerySet
from tests.reads.zoo.fields import BasketField, PointsField, PriceField, ShoutingField, TranslatedField

# MariaDB's default collation ignores case already.
NO_CASE = None if connection.vendor == "mysql" else "nocase"


class Specimen(models.Model):
    big = models.BigIntegerField(null=True)
    binary = models.BinaryField(null=True)
    boolean = models.BooleanField(null=True)
    char = models.CharField(max_length=50, null=True)
    date = models.DateField(null=True)
    datetime = models.DateTimeField(null=True)
    decimal = models.DecimalField(max_digits=12, decimal_places=4, null=True)
    duration = models.DurationField(null=True)
    email = models.EmailField(null=True)
    file = models.FileField(null=True)
    path = models.FilePathField(null=True)
    float = models.FloatField(null=True)
    address = models.GenericIPAddressField(null=True)
    integer = models.IntegerField(null=True)
    json = models.JSONField(null=True)
    positive_big = models.PositiveBigIntegerField(null=True)
    positive = models.PositiveIntegerField(null=True)
    positive_small = models.PositiveSmallIntegerField(null=True)
    slug = models.SlugField(null=True)
    small = models.SmallIntegerField(null=True)
    text = models.TextField(null=True)
    time = models.TimeField(null=True)
    url = models.URLField(null=True)
    uuid = models.UUIDField(null=True)
    seven = models.IntegerField(db_default=7)
    created = models.DateTimeField(db_default=Now())
    doubled = models.GeneratedField(
        expression=models.F("seven") * 2, output_field=models.IntegerField(), db_persist=True
    )
    basket = BasketField(null=True)
    price = PriceField(null=True)

    objects = GuardedManager(queries=True)


class PostgresSpecimen(models.Model):
    grid = postgres.ArrayField(postgres.ArrayField(models.IntegerField(null=True)), null=True)
    documents = postgres.ArrayField(models.JSONField(), null=True)
    moments = postgres.ArrayField(models.DateTimeField(), null=True)
    addresses = postgres.ArrayField(models.GenericIPAddressField(), null=True)
    pairs = postgres.HStoreField(null=True)
    integers = postgres.IntegerRangeField(null=True)
    big_integers = postgres.BigIntegerRangeField(null=True)
    decimals = postgres.DecimalRangeField(null=True)
    dates = postgres.DateRangeField(null=True)
    times = postgres.DateTimeRangeField(null=True)
    words = SearchVectorField(null=True)
    points = PointsField(null=True)

    objects = GuardedManager()

    class Meta:
        required_db_vendor = "postgresql"


class Word(models.Model):
    text = models.CharField(max_length=300, primary_key=True, db_collation=NO_CASE)
    uses = models.IntegerField(default=0)

    objects = GuardedManager()


class Tick(models.Model):
    at = models.DateTimeField(primary_key=True)

    objects = GuardedManager()


class Day(models.Model):
    date = models.DateField(primary_key=True)
    visits = models.IntegerField(default=0)

    objects = GuardedManager()


class Account(models.Model):
    email = models.CharField(max_length=50, unique=True, null=True, db_collation=NO_CASE)
    number = models.IntegerField(unique=True, null=True)
    team = models.IntegerField(null=True)
    is_lead = models.BooleanField(default=False)
    seat = models.IntegerField(null=True)
    badge = models.IntegerField(null=True)

    objects = GuardedManager(queries=True)

    class Meta:
        ordering = ["-team", "id"]
        constraints = [
            models.UniqueConstraint(fields=["team", "is_lead"], name="one_of_each"),
            # Only PostgreSQL has these two.
            models.UniqueConstraint(fields=["seat"], name="seat", deferrable=models.Deferrable.DEFERRED),
            models.UniqueConstraint(fields=["badge"], name="badge", include=["team"]),
        ]


class Profile(models.Model):
    account = models.OneToOneField(Account, models.CASCADE, null=True)
    mentor = models.ForeignKey(Account, models.SET_NULL, to_field="number", null=True, related_name="pupils")
    motto = models.CharField(max_length=50, default="")

    objects = GuardedManager()


class NoteQuerySet(models.QuerySet):
    def by(self, owner):
        return self.filter(owner=owner)


class GuardedNoteQuerySet(GuardedQuerySet):
    def by(self, owner):
        return self.filter(owner=owner)


class LiveManager(GuardedManager):
    def get_queryset(self):
        return super().get_queryset().filter(deleted_at=None)


class HandmadeManager(GuardedManager):
    def get_queryset(self):
        return NoteQuerySet(self.model, using=self._db).filter(owner=1)


class Owned(models.Model):
    owner = models.IntegerField(default=1)
    deleted_at = models.DateTimeField(null=True)

    objects = GuardedManager()
    live = LiveManager()
    mine = HandmadeManager()
    mixed = GuardedManager.from_queryset(NoteQuerySet)()
    derived = GuardedNoteQuerySet.as_manager()

    class Meta:
        abstract = True


class Note(Owned):
    text_en = models.CharField(max_length=50, default="hello")
    text_de = models.CharField(max_length=50, default="hallo")


class TranslatedNote(Note):
    class Meta:
        proxy = True

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.text = getattr(self, f"text_{get_language()[:2]}")


class TrackedNote(Note):
    class Meta:
        proxy = True

    @classmethod
    def from_db(cls, db, field_names, values, **kwargs):
        note = super().from_db(db, field_names, values, **kwargs)
        note.loaded = (db, field_names, values, sorted(kwargs))
        return note


class Vehicle(models.Model):
    plate = models.CharField(max_length=10, unique=True, null=True)

    objects = GuardedManager(queries=True)


class Insured(models.Model):
    """Guarded only as a part of a car."""

    policy = models.AutoField(primary_key=True)
    premium = models.IntegerField(default=0)


class Car(Vehicle, Insured):
    doors = models.IntegerField(default=4)


class MemberManager(GuardedManager, BaseUserManager):
    pass


class Member(AbstractBaseUser):
    name = models.CharField(max_length=50, unique=True)

    USERNAME_FIELD = "name"
    objects = MemberManager()


class Report(models.Model):
    """A test makes it a view or a table."""

    owner = models.IntegerField(unique=True)

    objects = GuardedManager(queries=True)

    class Meta:
        managed = False


class ReportProxy(Report):
    class Meta:
        proxy = True


class Slogan(models.Model):
    text = ShoutingField()

    objects = GuardedManager()


class PetManager(PolymorphicManager, GuardedManager):
    pass


class Pet(PolymorphicModel):
    name = models.CharField(max_length=50)

    objects = PetManager(queries=True)


class Dog(Pet):
    tricks = models.IntegerField(default=0)


class FolderManager(TreeManager, GuardedManager):
    pass


class Folder(MPTTModel):
    name = models.CharField(max_length=50)
    parent = TreeForeignKey("self", models.CASCADE, null=True, related_name="children")

    objects = FolderManager(queries=True)


class PathManager(MP_NodeManager, GuardedManager):
    pass


class PathNode(MP_Node):
    name = models.CharField(max_length=50)

    objects = PathManager(queries=True)


class NestedManager(GuardedManager, NS_NodeManager):
    pass


class NestedNode(NS_Node):
    name = models.CharField(max_length=50)

    objects = NestedManager(queries=True)


class Label(models.Model):
    text = models.CharField(max_length=50)
    content_type = models.ForeignKey(ContentType, models.CASCADE)
    object_id = models.IntegerField()
    subject = GenericForeignKey()

    objects = GuardedManager(queries=True)


class Team(models.Model):
    members = models.ManyToManyField(Account, through="Membership", related_name="teams")

    objects = GuardedManager(queries=True)


class Membership(models.Model):
    team = models.ForeignKey(Team, models.CASCADE)
    account = models.ForeignKey(Account, models.CASCADE)
    role = models.CharField(max_length=50)

    objects = GuardedManager(queries=True)


class Phrase(models.Model):
    text = TranslatedField(default=dict)
    code = models.CharField(max_length=5, default="")

    objects = GuardedManager(queries=True)


class SortedPhrase(Phrase):
    class Meta:
        proxy = True
        ordering = [
            models.Case(models.When(code=lazy(get_language, str)(), then=0), default=1),
            "pk",
        ]


class Poster(models.Model):
    labels = GenericRelation(Label)

    objects = GuardedManager(queries=True)
