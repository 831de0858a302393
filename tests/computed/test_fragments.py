import re
from collections import defaultdict
from functools import partial
from unittest import mock

import pytest
from django import template as templates
from django.contrib.auth.models import AnonymousUser
from django.core.paginator import Paginator
from django.middleware import csrf
from django.template import Context, Engine, TemplateSyntaxError
from django.test import Client, RequestFactory
from django.utils.functional import SimpleLazyObject

from cacheguard.computed import calls
from tests.app.models import Book
from tests.computed.support import (
    PAGES,
    Clock,
    Slow,
    give_credit,
    member,
    never_reused,
    outcome,
    page,
    reused,
    serve,
    template,
    warm,
)

register = templates.Library()


@register.simple_tag(takes_context=True)
def add_to_block(context, text):
    """As django-sekizai does."""
    context["holder"]["js"].append(text)
    return ""


@register.simple_tag(takes_context=True)
def flattened(context):
    return dict(context.flatten())["a"]


@register.simple_tag(takes_context=True)
def card(context, name, **more):
    """As the tags of Oscar, Wagtail and crispy-forms render another template."""
    flat = context.flatten()
    flat.update(**more)
    return context.template.engine.get_template(name).render(Context(flat))


@register.simple_tag(takes_context=True)
def own_token(context):
    return csrf.get_token(context.request)


@register.simple_tag(takes_context=True)
def late_header(context):
    meta = context.request.META
    context.get("unkeyable")
    return meta["HTTP_X_A"]


def fragment(text, options=""):
    return template(f"{{% computed {options} %}}{text}{{% endcomputed %}}")


def engine(**sources):
    loaders = [
        ("django.template.loaders.cached.Loader", [("django.template.loaders.locmem.Loader", sources)])
    ]
    return Engine(loaders=loaders, builtins=["cacheguard.templatetags.cacheguard", __name__])


def render(engine, name, **variables):
    return lambda: engine.get_template(name).render(Context(variables))


def test_a_preview_of_an_edited_instance_and_the_live_row_keep_their_own_text():
    pk = Book.objects.create(title="live").pk
    card = fragment("{{ book.title }}")

    def show(**edits):
        book = Book.objects.get(pk=pk)
        vars(book).update(edits)
        return lambda: card.render({"book": book})

    assert [warm(show()), warm(show(title="draft")), reused(show())] == ["live", "draft", "live"]


@pytest.mark.once
def test_two_instances_with_one_str_are_two_inputs():
    card, books = fragment("{{ book.stock }}"), [Book(pk=1, stock=1), Book(pk=1, stock=2)]
    assert str(books[0]) == str(books[1])
    assert [warm(lambda: card.render({"book": book})) for book in books] == ["1", "2"]  # noqa: B023


@pytest.mark.once
def test_only_the_variables_that_are_read_count_and_absent_ones_too():
    card = fragment("{% if shown %}{{ a|default:'none' }}{% endif %}")
    assert warm(lambda: card.render({"shown": True, "unread": object()})) == "none"
    assert reused(lambda: card.render({"shown": True, "unread": 2})) == "none"
    assert warm(lambda: card.render({"shown": True, "a": "<"})) == "&lt;"
    assert warm(lambda: card.render({"a": 1})) == reused(lambda: card.render({"a": 2})) == ""


@pytest.mark.once
def test_equal_fragments_in_two_templates_share_nothing():
    text = "{% computed %}{% include './part' %}{% endcomputed %}"
    found = engine(**{"a/page": text, "b/page": text, "a/part": "A", "b/part": "B"})
    assert [warm(render(found, "a/page")), warm(render(found, "b/page"))] == ["A", "B"]


@pytest.mark.once
def test_a_fragment_follows_the_blocks_of_the_template_that_extends_it():
    found = engine(
        base="{% computed %}{% block a %}base {{ x }}{% endblock %}{% endcomputed %}",
        one="{% extends 'base' %}{% block a %}one{% endblock %}",
        two="{% extends 'base' %}{% block a %}"
        "{% computed %}two {{ block.super }}{% endcomputed %}{% endblock %}",
    )
    for name, x, text in [
        ("base", 1, "base 1"),
        ("one", 1, "one"),
        ("two", 1, "two base 1"),
        ("two", 2, "two base 2"),
    ]:
        assert warm(render(found, name, x=x)) == text


@pytest.mark.once
def test_the_escaping_around_a_fragment_is_an_input():
    found = engine(
        part="{% computed %}{{ a }}{% endcomputed %}",
        off="{% autoescape off %}{% include 'part' %}{% endautoescape %}",
    )
    assert [warm(render(found, name, a="<")) for name in ("off", "part")] == ["<", "&lt;"]


@pytest.mark.once
def test_a_fragment_that_adds_to_a_sekizai_block_runs_each_time():
    found = engine(page="{% computed %}{% add_to_block 'a.js' %}{% endcomputed %}{{ holder.js|join:'' }}")

    def call():
        assert render(found, "page", holder=defaultdict(list))() == "a.js"

    assert never_reused(call).reason == "changes its input: holder"


@pytest.mark.once
@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("{% computed %}{% firstof 'set' as a %}{% endcomputed %}{{ a }}", "set"),
        ("{% for n in '1234' %}{% computed %}{% cycle 'a' 'a' 'b' %}{% endcomputed %}{% endfor %}", "aaba"),
        (
            (
                "{% for n in '1112' %}{% computed %}"
                "{% ifchanged n %}{{ n }}{% endifchanged %}{% endcomputed %}{% endfor %}"
            ),
            "12",
        ),
        (
            (
                "{% cycle 'x' 'y' as a %}{% with b=1 %}"
                "{% computed %}{% cycle a %}{% endcomputed %}{% endwith %}{{ a }}"
            ),
            "xyy",
        ),
        ("{% computed %}{% flattened %}{% endcomputed %}", "1"),
    ],
    ids=["variable", "cycle", "ifchanged", "named cycle", "flatten"],
)
def test_a_fragment_with_state_outside_it_renders_as_without_the_tag(text, right):
    found = engine(page=text)
    assert [render(found, "page", a=1)() for _ in range(5)] == [right] * 5
    never_reused(render(found, "page", a=1))


@pytest.mark.once
@pytest.mark.parametrize(
    "inner",
    ["{{ a }}{{ b }}{{ c }}", "{% computed %}{{ a }}{{ b }}{{ c }}{% endcomputed %}", "{% card 'last' %}"],
)
def test_a_flattened_context_counts_by_the_variables_that_are_used(inner):
    found = engine(
        page="{% computed %}{% card 'inner' b='!' %}{% endcomputed %}",
        inner=inner,
        last="{% computed %}{{ a }}{{ b }}{{ c }}{% endcomputed %}",
    )
    assert warm(render(found, "page", a=1, b=object())) == "1!"
    assert reused(render(found, "page", a=1, b=object(), unused=object())) == "1!"
    assert render(found, "page", a=2)() == "2!"
    assert render(found, "page", a=1, c=3)() == "1!3"


@pytest.mark.once
def test_a_flattened_context_takes_a_variable_of_any_name():
    found = engine(page="{% computed %}{% card 'inner' self=a %}{% endcomputed %}", inner="{{ self }}")
    assert warm(render(found, "page", a=1)) == "1"


@pytest.mark.once
def test_a_request_in_a_flattened_context_counts_by_what_is_read_from_it():
    found = engine(page="{% computed %}{% card 'inner' %}{% endcomputed %}", inner="{{ request.path }}")
    for path in ("/a/", "/b/"):
        assert warm(render(found, "page", request=RequestFactory().get(path))) == path


@pytest.mark.once
def test_a_flattened_context_keeps_the_values_that_it_had():
    @register.simple_tag(takes_context=True)
    def changing(context):
        with context.push(a="old"):
            first = context.flatten()
            context["a"] = "new"
        second = Context(first).flatten()
        first["b"] = "new"
        return first["a"] + second["b"]

    found = engine(page="{% computed %}{% changing %}{% endcomputed %}")
    assert [warm(render(found, "page", b=each)) for each in "12"] == ["old1", "old2"]


@pytest.mark.once
def test_an_outer_fragment_depends_on_the_variables_of_a_warm_inner_one():
    found = engine(
        inner="{% computed %}{{ a }}{% endcomputed %}",
        outer="{% computed %}{% include 'inner' %}{% endcomputed %}",
    )
    for a in "12":
        warm(render(found, "inner", a=a))
    assert [warm(render(found, "outer", a=a)) for a in "12"] == ["1", "2"]


@pytest.mark.once
@pytest.mark.parametrize(
    "text",
    [
        "{{ request.path }}",
        "{{ request.GET.a }}",
        "{% querystring b=1 %}",
        "{{ request.get_full_path }}",
        "{{ request.COOKIES.a }}",
        "{{ request.META.HTTP_X_A }}",
        "{{ request.headers.x_a }}",
        "{{ request.headers.items|length }}{{ request.headers|dictsort:0 }}{{ request.COOKIES }}",
        "{{ request }}",
        "{% computed %}{{ request.path }}{% endcomputed %}",
    ],
)
def test_a_request_counts_by_what_is_read_from_it(text):
    def request(letter, **more):
        headers = {"X-A": letter, "Cookie": f"a={letter}"}
        found = RequestFactory().get(f"/{letter}/?a={letter}", headers=headers, **more)
        found.user = AnonymousUser()
        return found

    plain, card = template(re.sub("{% (end)?computed %}", "", text)), fragment(text)
    right = [plain.render({}, request(letter)) for letter in "ab"]
    assert right[0] != right[1]
    assert [warm(lambda: card.render({}, request(letter))) for letter in "ab"] == right  # noqa: B023
    assert reused(lambda: card.render({}, request("a", REMOTE_ADDR="10.0.0.9"))) == right[0]


@pytest.mark.parametrize(
    "text", ["{{ user }}", "{{ request.user }}", "{{ user }}{{ perms.auth.view_user|yesno:',' }}"]
)
def test_a_page_depends_on_the_user_of_a_fragment_that_was_reused(text):
    card = fragment(text)
    serve(lambda request: card.render({}, request))
    ann = member("ann")
    for client, name in ((ann, "ann"), (member("bob"), "bob"), (Client(), "AnonymousUser")):
        warm(page(client, "/warms-the-fragment/"))
        assert warm(page(client)) == name
    ann.user.username = "anna"
    ann.user.save()
    assert page(ann)() == "anna"


@pytest.mark.once
@pytest.mark.parametrize("has_pages", [True, False])
def test_a_form_in_a_fragment_has_each_visitors_own_token(has_pages, settings):
    settings.MIDDLEWARE = [each for each in settings.MIDDLEWARE if has_pages or each != PAGES]
    form = fragment("{% csrf_token %}")
    serve(lambda request: form.render({}, request))
    warm(page())
    for client in (Client(enforce_csrf_checks=True) for _ in range(2)):
        token = re.search(r"\w{64}", reused(page(client)))[0]
        assert client.post("/", {"csrfmiddlewaretoken": token}).status_code == 200


@pytest.mark.once
@pytest.mark.parametrize("text", ["{{ csrf_token|slice:'1:' }}", "{% own_token %}"])
def test_a_token_in_another_form_is_never_reused(text):
    loop = "{% for n in '123' %}{% computed %}" + text + "{% endcomputed %}{% endfor %}"
    found = engine(page="{{ csrf_token }}" + loop)
    serve(lambda request: found.get_template("page").render(templates.RequestContext(request)))
    for client in (Client() for _ in range(4)):
        text = page(client)()
        last = text[-64:] if len(text) == 4 * 64 else text[0] + text[-63:]
        assert csrf._unmask_cipher_token(last) == client.cookies["csrftoken"].value


def token_of(secret):
    return csrf._mask_cipher_secret(secret * 32)


def secrets_in(text):
    """Return the first letter of each token's secret. A token may be written backwards, after a `<`."""
    tokens = (each[:0:-1] if each[0] == "<" else each for each in text.split())
    return "".join(csrf._unmask_cipher_token(each)[0] for each in tokens)


BACKWARDS = "{% if n %} <{{ csrf_token|slice:'::-1' }}{% endif %}"


@pytest.mark.once
def test_one_run_with_a_token_is_reused_only_for_its_owner():
    form = fragment("{{ csrf_token }}" + BACKWARDS)

    def show(secret, n):
        return lambda: secrets_in(form.render({"csrf_token": token_of(secret), "n": n}))

    warm(show("a", 0))
    assert [show("a", 1)(), reused(show("a", 1)), show("b", 1)(), show("c", 1)()] == ["aa", "aa", "bb", "cc"]


@pytest.mark.once
def test_an_owners_fragment_does_not_prove_the_block_around_it():
    found = engine(
        inner="{% computed %}{{ csrf_token }}" + BACKWARDS + "{% endcomputed %}",
        outer="{% computed %}{% include 'inner' %}{% endcomputed %}",
    )
    for _ in range(3):
        render(found, "inner", csrf_token=token_of("a"), n=0)()
    shown = [secrets_in(render(found, "outer", csrf_token=token_of(each), n=1)()) for each in "aaaab"]
    assert shown == ["aa"] * 4 + ["bb"]


@pytest.mark.once
def test_a_proof_without_a_token_does_not_cover_a_branch_that_has_one_only_in_another_form():
    form = fragment("{% if csrf_token %}" + BACKWARDS + "{% endif %}")
    warm(lambda: form.render({"csrf_token": token_of("a"), "n": 0}))
    assert [secrets_in(form.render({"csrf_token": token_of(each), "n": 1})) for each in "ab"] == ["a", "b"]


@pytest.mark.once
def test_a_page_hears_of_what_a_fragment_reads_after_it_has_been_refused():
    compiled = engine(page="{% computed %}{% late_header %}{% endcomputed %}").get_template("page")
    serve(lambda request: compiled.render(templates.RequestContext(request, {"unkeyable": object()})))
    assert [warm(page(headers={"X-A": letter})) for letter in "ab"] == ["a", "b"]


@pytest.mark.once
def test_a_variable_that_cannot_be_keyed_is_named_and_can_have_a_stand_in():
    text = "{% for each in rows %}{{ each }}{% endfor %}"
    plain, keyed = fragment(f"\n{text}"), fragment(text, "rows=version timeout=5")
    assert never_reused(lambda: plain.render({"rows": iter("a")})).reason.startswith(
        "can't be keyed: rows (str_"
    )
    for version in "ab":
        assert warm(lambda: keyed.render({"rows": iter(version), "version": version})) == version  # noqa: B023


@pytest.mark.once
@pytest.mark.parametrize("options", ["60", "timeout='soon'", "timeout=missing"])
def test_a_bad_option_is_a_syntax_error(options):
    with pytest.raises(TemplateSyntaxError, match="'computed'"):
        fragment("", options).render({})


def test_a_loop_over_a_paginators_page_is_reused_and_follows_its_rows():
    Book.objects.bulk_create(Book(pk=pk, title=f"t{pk}") for pk in (1, 2, 3))
    made = fragment("{% for book in books %}{{ book.title }}{% endfor %}")

    def render(number):
        return made.render({"books": Paginator(Book.objects.order_by("pk"), 2).page(number)})

    assert [warm(partial(render, number)) for number in (1, 2)] == ["t1t2", "t3"]
    Book.objects.filter(pk=1).update(title="new")
    assert render(1) == "newt2"


@pytest.fixture
def _clock(monkeypatch):
    Clock(monkeypatch)
    give_credit(monkeypatch, 0.25)


@pytest.mark.usefixtures("_clock")
def test_a_fragment_whose_inputs_never_repeat_stops_paying_until_they_do():
    made, began = fragment("{{ value.text }}"), Slow.clock.now
    for number in range(3000):
        made.render({"value": Slow(number, rendering=0.002, keying=0.001)})
    assert Slow.clock.now - began < 3000 * 0.002 * 1.04 + 0.25
    reads = [outcome(lambda: made.render({"value": Slow(-1, 0.002, 0.001)}))[1] for _ in range(150)]
    assert "costs more than it saves" in {read.reason for read in reads}
    assert {read.tier for read in reads[-10:]} == {"reused"}


@pytest.mark.usefixtures("_clock")
def test_a_fragment_whose_hit_takes_longer_than_its_run_stops_paying():
    made, began = fragment("{{ value.text }}"), Slow.clock.now
    for _ in range(3000):
        made.render({"value": Slow(1, rendering=0.001, keying=0.003)})
    assert Slow.clock.now - began < 3000 * 0.001 * 1.1 + 0.25


@pytest.mark.usefixtures("_clock")
def test_loading_a_lazy_input_is_no_cost_of_the_fragment():
    made = fragment("{{ user }}{{ value.text }}")
    contexts = ({"user": SimpleLazyObject(Slow(0, 0.01).text), "value": Slow(1, 0.001)} for _ in range(60))
    assert [outcome(partial(made.render, each))[1].tier for each in contexts][2:] == ["reused"] * 58


@pytest.mark.usefixtures("_clock")
def test_a_fragment_that_is_never_kept_still_says_why_when_it_has_stopped_paying():
    made = fragment("{{ value.text }}{% firstof 'x' as mark %}")
    with mock.patch.object(calls, "Trace", wraps=calls.Trace) as traced:
        reads = [outcome(lambda: made.render({"value": Slow(1, keying=0.01)}))[1] for _ in range(100)]
    assert traced.call_count < 30
    assert {read.reason for read in reads} == {"changes its input: mark"}
