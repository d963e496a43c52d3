"""For annotations and values built at random: equal, or refused with the path named."""

import dataclasses
import datetime as dt
import enum
import itertools
import os
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, TypeVar, Union
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typing_extensions import TypedDict

from jobyard import App, InvalidJob, JobFailed, Spec

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "a"
    BLUE = "b"


class Planet(enum.Enum):
    EARTH = (5.9, 6.3)


@dataclasses.dataclass
class Page(Generic[T]):
    items: list[T]


ZONES = st.sampled_from([None, dt.UTC, ZoneInfo("Europe/London")])
TEXTS = st.sampled_from(["", "a", "1", "null", "2026-01-01", str(UUID(int=1)), '{"$jobyard":'])
TIMES = st.datetimes(dt.datetime(2000, 1, 1), dt.datetime(2040, 1, 1), timezones=ZONES)
LEAVES = [
    *((int, st.integers()), (float, st.floats(allow_nan=False, allow_infinity=False))),
    *((str, TEXTS), (bool, st.booleans()), (type(None), st.none()), (bytes, st.binary(max_size=3))),
    *((Path, TEXTS.map(Path)), (UUID, st.just(UUID(int=1))), (dt.date, st.dates())),
    *((dt.datetime, TIMES), (Decimal, st.sampled_from([Decimal("1"), Decimal("0.10")]))),
    *((Colour, st.sampled_from(Colour)), (Planet, st.just(Planet.EARTH))),
    *((Literal["a", 1], st.sampled_from(["a", 1])), (NewType("Id", int), st.integers())),
    (Any, st.sampled_from([1, "a", None, [1.5], {"a": [True]}])),
]
NUMBERS = itertools.count()


def records(annotation):
    """Classes with one field, `x`."""
    name = f"Record{next(NUMBERS)}"
    return [
        lambda: dataclasses.make_dataclass(name, [("x", annotation)]),
        lambda: msgspec.defstruct(name, [("x", annotation)], rename="upper"),
        lambda: msgspec.defstruct(name, [("x", annotation)], tag=True, array_like=True),
        lambda: attrs.make_class(name, {"x": attrs.field(type=annotation)}),
        lambda: NamedTuple(name, [("x", annotation)]),
        lambda: TypedDict(name, {"x": annotation}),
    ]


def models(annotation):
    fields = [
        pydantic.Field(),
        pydantic.Field(alias="X"),
        pydantic.Field(serialization_alias="written"),
        pydantic.Field(validation_alias="read"),
        pydantic.AfterValidator(lambda x: [x]),
    ]
    config = pydantic.ConfigDict(validate_by_name=True, arbitrary_types_allowed=True)
    return [
        lambda field=field: pydantic.create_model(
            "Model", __config__=config, x=Annotated[annotation, field], unset=(int, 5)
        )
        for field in fields
    ]


@st.composite
def cases(draw, depth=3, with_models=False):
    """An annotation, and a strategy for its values."""
    shapes = ["leaf", "list", "dict", "tuple", "union", "union", "page", "record"]
    shape = draw(st.sampled_from(shapes + ["model"] * 3 * with_models)) if depth else "leaf"
    if shape == "leaf":
        return draw(st.sampled_from(LEAVES))
    inner, values = draw(cases(depth - 1, with_models))
    lists = st.lists(values, max_size=2)
    if shape == "list":
        kind, build = draw(st.sampled_from([(list, list), (Sequence, list), (deque, deque)]))
        return kind[inner], lists.map(build)
    if shape == "dict":
        key, keys = draw(st.sampled_from([LEAVES[0], LEAVES[2], LEAVES[6], LEAVES[11]]))
        return dict[key, inner], st.dictionaries(keys, values, max_size=2)
    if shape == "page":
        return Page[inner], lists.map(Page)
    if shape in ("record", "model"):
        kind = draw(st.sampled_from((records if shape == "record" else models)(inner)))()
        build = kind if shape == "record" else kind.model_construct
        return kind, values.map(lambda value: build(x=value))
    other, others = draw(cases(depth - 1, with_models))
    if shape == "tuple":
        return tuple[inner, other], st.tuples(values, others)
    return Union[inner, other], values | others  # noqa: UP007


def echo_of(annotation):
    def echo(value):
        return value

    echo.__annotations__ = {"value": annotation, "return": annotation}
    app = App("memory://")
    return app, app.task(echo)


def through(annotation, value):
    """As an argument, as an argument by name, and each as a result."""
    app, echo = echo_of(annotation)
    with app.testing():
        jobs = [echo.enqueue(value), app.enqueue(Spec("echo", {"value": value}))]
        assert "$jobyard" not in repr(jobs[0].info().params).replace('{"$jobyard":', "")
        return [job.result() for job in jobs]


@settings(max_examples=400)
@given(cases(), st.data())
def test_a_value_of_its_annotation_comes_back_as_it_was(case, data):
    annotation, values = case
    value = data.draw(values)
    for back in through(annotation, value):
        assert back == value or repr(back) == repr(value)
        assert repr(back).count("London") == repr(value).count("London")


@settings(max_examples=400)
@given(cases(with_models=True), cases(with_models=True), st.booleans(), st.data())
def test_any_value_comes_back_equal_or_is_refused_with_its_path(case, other, fits, data):
    value = data.draw((case if fits else other)[1])
    try:
        echo_of(case[0])[1].spec(value)
    except InvalidJob as error:
        assert " - at `$.value" in str(error) and "; " in str(error)
    else:
        for back in through(case[0], value):
            assert as_lists(back) == as_lists(value) or repr(back) == repr(value)


def as_lists(value):
    """An annotation may turn one kind of sequence into another."""
    if isinstance(value, list | tuple | deque):
        return [as_lists(item) for item in value]
    return {k: as_lists(v) for k, v in value.items()} if isinstance(value, dict) else value


@dataclasses.dataclass
class Tree:
    path: os.PathLike | None
    children: "list[Tree]"


@dataclasses.dataclass
class Doubling:
    n: int

    def __post_init__(self):
        self.n *= 2


@dataclasses.dataclass
class ById:
    id: int
    extra: Any

    def __eq__(self, other):
        return self.id == other.id


class Sloppy(pydantic.BaseModel):
    note: str = None


class Nested(pydantic.BaseModel):
    parts: dict[str, list[Sloppy | None]] = {}
    at: dt.datetime | None = None


class Lookup(dict):
    def __getitem__(self, key):
        return super().__getitem__(key)[-1]


class Constants(pydantic.BaseModel, ser_json_inf_nan="constants"):
    ratio: float


class Hidden(pydantic.BaseModel):
    token: str = pydantic.Field("", exclude=True)


@dataclasses.dataclass
class Salted:
    salt: dataclasses.InitVar[str]


def test_an_ordered_dict_keeps_its_order_and_a_bad_annotation_counts_as_none():
    ordered = OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    assert [list(one) for one in through(dict[str, object], ordered)] == [["b", "a"]] * 2
    assert through(["not", "a", "type"], [1]) == [[1]] * 2


def test_recursive_classes_iterators_and_unset_fields_come_back():
    tree = Tree(None, [Tree(Path("a"), [])])
    assert through(Tree, tree) == [tree] * 2
    assert through(Sloppy, Sloppy()) == [Sloppy()] * 2
    nested = Nested(parts={"a": [None, Sloppy(note="x")]})
    assert [one.model_dump(exclude_unset=True) for one in through(Nested, nested)] == [
        {"parts": {"a": [None, {"note": "x"}]}}
    ] * 2
    at = dt.datetime(2026, 1, 1, tzinfo=ZoneInfo("Europe/London"))
    assert [one.at.tzinfo for one in through(Nested, Nested(at=at))] == [at.tzinfo] * 2
    app, echo = echo_of(Iterable[int])
    with app.testing():
        assert echo.enqueue(n for n in range(3)).result() == [0, 1, 2]


@pytest.mark.parametrize(
    ("annotation", "value", "cause"),
    [
        (Doubling, Doubling(1), r"\$.value.n"),
        (ById, ById(1, (1, 2)), r"\$.value.extra"),
        (Iterable[int], itertools.count(), "4 MiB"),
        (Iterable[str], "text", "Expected `Iterable`"),
        (dict, {"$jobyard": ["codec", "x"], "value": 1}, "Jobyard's own"),
        (dict, Lookup(a=[1]), "looks keys up in another way"),
        (list[Constants], [Constants(ratio=float("inf"))], r"infinity.*\$.value\[0\]"),
        (Hidden, Hidden(token="x"), "exclude=True"),
        (Salted, Salted("x"), "its annotation, Salted"),
        ("Missing", Tree(None, []), "missing at run time: Missing"),
    ],
)
def test_what_would_change_unnoticed_is_refused(annotation, value, cause):
    with pytest.raises(InvalidJob, match=cause):
        echo_of(annotation)[1].spec(value)


def test_a_result_that_could_never_be_stored_is_refused_before_the_work():
    app = App("memory://")

    def connect() -> ZoneInfo: ...

    with pytest.raises(InvalidJob, match=r"app.codec.*keep_result=False"):
        app.task(connect).enqueue()
    app.task(name="dropped", keep_result=False)(connect).enqueue()


def test_a_codec_that_loses_something_is_refused():
    app, echo = echo_of(complex)
    app.codec(complex, encode=lambda number: number.real, decode=complex)
    with app.testing():
        assert echo.enqueue(2 + 0j).result() == 2 + 0j
        with pytest.raises(InvalidJob, match="correct the codec of complex"):
            echo.enqueue(2 + 1j)


def test_a_class_that_is_defined_after_a_first_use_counts_from_then_on():
    app = App("memory://")
    module = {"app": app, "dataclasses": dataclasses, "__name__": "late"}
    exec("@app.task\ndef take(row: 'Row | None'): return repr(row)\ntake.spec(None)", module)
    module["Row"] = Tree
    with app.testing():
        assert module["take"].enqueue(Tree(None, [])).result() == "Tree(path=None, children=[])"


def test_a_result_without_an_annotation_must_be_plain_json():
    app = App("memory://")
    with app.testing(), pytest.raises(JobFailed, match=r"tuple would come back as list; annotate"):
        app.task(name="pair")(lambda: (1, 2)).enqueue().result()


class Shift(NamedTuple):
    at: dt.datetime


class Rota(pydantic.BaseModel):
    shift: Shift


def test_a_zone_is_kept_in_a_named_tuple_inside_a_model(app):
    @app.task
    def zone(rota: Rota) -> str:
        return rota.shift.at.tzinfo.key

    with app.testing():
        at = dt.datetime(2027, 1, 1, tzinfo=ZoneInfo("Europe/Paris"))
        assert zone.enqueue(Rota(shift=Shift(at))).result() == "Europe/Paris"
