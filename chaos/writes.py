"""The writes of a run. Each is one transaction, marks its rows, and says whether it committed a change."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from django.db import connection, transaction
from django.db.models import F

from chaos import reads
from chaos.catalogue import (
    ACCOUNTS,
    BESTSELLER,
    BUSY,
    FEATURED,
    ITEMS,
    LISTINGS,
    ORDER,
    PAGES,
    POPULAR,
    SEASONAL,
    SHELVES,
    VAULT,
    first_slug,
    group_of,
    slugs_of,
)
from chaos.history import Event, Log, Saving
from chaos.journal import END_TURN, TAKE_TURN, run_unseen
from chaos.models import Click, Delivery, Item, Shelf, Visit

# The worker puts its history here.
histories: list[Log[Event]] = []


def note(event: Event) -> None:
    histories[0].add([event])


@contextmanager
def _in_turn() -> Iterator[None]:
    """Surround a write that uses the unique index."""
    if connection.vendor == "mysql":
        run_unseen(TAKE_TURN)
    yield  # after an error, the connection is closed
    if connection.vendor == "mysql":
        run_unseen(END_TURN)


def _some_item() -> int:
    return random.choice(random.choice([BUSY, ITEMS]))


def _locked_group() -> list[Item]:
    """Locked in the order of their keys, so that writers never deadlock, and then shuffled."""
    items = list(Item.objects.filter(pk__in=group_of(_some_item())).order_by("pk").select_for_update())
    return random.sample(items, len(items))


def touch(mark: int) -> bool:
    return bool(Item.objects.filter(pk=_some_item()).update(mark=mark))


@_in_turn()
def touch_by_slug(mark: int) -> bool:
    return bool(Item.objects.filter(slug=first_slug(_some_item())).update(mark=mark))


@transaction.atomic
def transfer(mark: int) -> bool:
    giver, taker, *_ = _locked_group()
    for item, amount in ((giver, -1), (taker, 1)):
        Item.objects.filter(pk=item.pk).update(stock=F("stock") + amount, mark=mark)
    return True


@transaction.atomic
def edit(mark: int) -> bool:
    item = Item.objects.select_for_update().get(pk=_some_item())
    item.price, item.shelf_id, item.mark = random.randrange(len(ITEMS)), random.choice(SHELVES), mark
    item.save()
    return True


def move(mark: int) -> bool:
    return bool(Item.objects.filter(pk=_some_item()).update(shelf=random.choice(SHELVES), mark=mark))


@transaction.atomic
def swap_shelves(mark: int) -> bool:
    first, second, *_ = _locked_group()
    first.shelf_id, second.shelf_id = second.shelf_id, first.shelf_id
    first.mark = second.mark = mark
    return bool(Item.objects.bulk_update([first, second], ["shelf", "mark"]))


def _save(write: int, pk: int, added: int = 0, **assigned: int) -> bool:
    """Read and save with no lock, in a GET, a POST or a task. The instance may be out of date by then."""
    with reads.serving(random.choice(["GET", "GET", "POST", None])):
        began = time.monotonic()
        item = Item.objects.get(pk=pk)
    item.stock += added
    vars(item).update(assigned)
    note(Saving(write, pk, began, list(assigned), added))
    if random.random() < 0.2:
        Item.objects.bulk_update([item], ["shelf", "price", "stock", "active", "mark"])
    else:
        item.save()
    return True


def save_unlocked(mark: int, pk: int = FEATURED) -> bool:
    if random.random() < 0.2:
        return _save(mark, pk, mark=mark, price=random.randrange(len(ITEMS)), shelf_id=random.choice(SHELVES))
    return _save(mark, pk, mark=mark)


def pay(_: int) -> bool:
    return bool(Item.objects.filter(pk=ORDER).update(stock=F("stock") + 1))


def mail(mark: int) -> bool:
    """Change another column than a payment does."""
    return _save(mark, ORDER, mark=mark)


def top_up(mark: int) -> bool:
    """Change the same column, from the value that was read."""
    return _save(mark, ORDER, added=1, mark=mark)


def count_hits(_: int) -> bool:
    """Write an unrelated table, which the journal leaves out."""
    model: Any = random.choice([Click, Visit])
    model.objects.filter(page=random.choice(PAGES)).update(hits=F("hits") + 1)
    return False


def log_hit(_: int) -> bool:
    model: Any = random.choice([Click, Visit])
    model.objects.create(page=len(PAGES) + 1)
    return False


def rest_and_save(mark: int) -> bool:
    time.sleep(random.uniform(0, 0.3))
    return save_unlocked(mark)


def save_bestseller(mark: int) -> bool:
    return save_unlocked(mark, BESTSELLER)


def sell_bestseller(mark: int) -> bool:
    return bool(Item.objects.filter(pk=BESTSELLER).update(stock=F("stock") - 1, mark=mark))


def move_bestseller(mark: int) -> bool:
    return bool(Item.objects.filter(pk=BESTSELLER).update(shelf=random.choice(SHELVES), mark=mark))


def deposit(mark: int) -> bool:
    """The lock is on something else, and the account is read as any row is."""
    pk, is_postgresql = random.choice(ACCOUNTS), connection.vendor == "postgresql"
    with transaction.atomic(), connection.cursor() as cursor:
        if pk == ACCOUNTS[0]:
            Shelf.objects.select_for_update(no_key=is_postgresql).get(pk=VAULT)
        else:
            cursor.execute("SELECT pg_advisory_xact_lock(2)" if is_postgresql else "SELECT GET_LOCK('2', 60)")
        account = Item.objects.get(pk=pk)
        account.stock, account.mark = account.stock + 1, mark
        account.save()
    if pk != ACCOUNTS[0] and not is_postgresql:
        with connection.cursor() as cursor:
            cursor.execute("SELECT RELEASE_LOCK('2')")
    return True


def deliver(mark: int) -> bool:
    Delivery.objects.create(item_number=random.choice(POPULAR), mark=mark)
    return True


def flood_the_log() -> None:
    """Invalidate many rows, none of which exists."""
    for first in range(10_000, 15_000, 500):
        rows: Any = Item.objects.filter(pk__in=range(first, first + 500))
        rows.invalidate()


def reprice(mark: int) -> bool:
    return bool(Item.objects.filter(pk=_some_item()).update(price=random.randrange(len(ITEMS)), mark=mark))


def switch(mark: int) -> bool:
    return bool(Item.objects.filter(pk=_some_item()).update(active=~F("active"), mark=mark))


@_in_turn()
@transaction.atomic
def rename(mark: int) -> bool:
    item, *_ = group = _locked_group()
    (item.slug,) = set(slugs_of(item.pk)) - {each.slug for each in group}
    item.mark = mark
    item.save(update_fields=["slug", "mark"])
    return True


def switch_shelf(mark: int) -> bool:
    return bool(Shelf.objects.filter(pk=random.choice(SHELVES)).update(open=~F("open"), mark=mark))


@_in_turn()
def create_or_delete(mark: int) -> bool:
    pk = random.choice(SEASONAL)
    if Item.objects.filter(pk=pk).delete()[0]:
        return True
    values = {"slug": first_slug(pk), "shelf_id": random.choice(SHELVES), "mark": mark}
    return Item.objects.get_or_create(values, pk=pk)[1]


@transaction.atomic
def change(pks: range, mark: int, *, switching: bool) -> bool:
    """The write that a scenario asks for at a chosen moment."""
    items = Item.objects.filter(pk__in=pks)
    list(items.order_by("pk").select_for_update())
    return bool(items.update(mark=mark, active=~F("active")) if switching else items.update(mark=mark))


def raw_sql(mark: int) -> bool:
    with connection.cursor() as cursor:
        cursor.execute("UPDATE chaos_item SET mark = %s WHERE id = %s", [mark, _some_item()])
    return True


@transaction.atomic
def _change_and_roll_back(pk: int, mark: int) -> None:
    """Reading the change gives the cache every chance to keep it."""
    Item.objects.filter(pk=pk).update(price=-1, mark=-mark)
    reads.ask(random.choice(LISTINGS))
    if Item.objects.get(pk=pk).mark != -mark:
        raise AssertionError(f"A transaction did not see its own change to item {pk}.")
    transaction.set_rollback(True)


def roll_back(mark: int) -> bool:
    _change_and_roll_back(_some_item(), mark)
    return False


@transaction.atomic
def roll_back_to_savepoint(mark: int) -> bool:
    kept, undone, *_ = _locked_group()
    Item.objects.filter(pk=kept.pk).update(mark=mark)
    _change_and_roll_back(undone.pk, mark)
    return True


# What invalidates a whole table or every listing is rare, or it would sweep stale values away unseen.
_WEIGHTS: dict[Callable[[int], bool], float] = {
    touch: 35,
    touch_by_slug: 8,
    transfer: 30,
    edit: 2,
    move: 3,
    swap_shelves: 2,
    save_unlocked: 6,
    pay: 2,
    mail: 2,
    top_up: 2,
    count_hits: 4,
    log_hit: 4,
    deposit: 4,
    deliver: 2,
    reprice: 3,
    switch: 3,
    rename: 3,
    switch_shelf: 3,
    create_or_delete: 2,
    raw_sql: 0.2,
    roll_back: 6,
    roll_back_to_savepoint: 5,
}


def choose(focus: Sequence[str]) -> Callable[[int], bool]:
    """Return one of the writes that `focus` names, or of the usual mix if it names none."""
    if focus:
        write: Callable[[int], bool] = globals()[random.choice(focus)]
        return write
    return random.choices(list(_WEIGHTS), list(_WEIGHTS.values()))[0]
