"""The machinery on a schema of its own, with aliases, secrets and arrays of tagged tables."""

from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import AliasChoices, Field, SecretStr

from ultrajax.config import Config, reference
from ultrajax.config.base import Section
from ultrajax.config.faults import validate
from ultrajax.config.layers import merge, read_layer
from ultrajax.config.overrides import override_layers
from ultrajax.errors import InputError


class Hub(Section):
    type: Literal["hub"]
    token: SecretStr | None = None
    width: int = Field(1, validation_alias=AliasChoices("width", "breadth"))
    """How wide."""
    files: str | tuple[str, ...] = ()


class Text(Section):
    type: Literal["text"]


class Mix(Section):
    type: Literal["mix"]
    mix: tuple[Annotated[Hub | Text, Field(discriminator="type")], ...] = Field(min_length=1)


class Root(Section):
    source: Annotated[Hub | Text | Mix, Field(discriminator="type")]
    short: Literal["none"] | Hub = "none"


def faults(**table):
    with pytest.raises(InputError) as caught:
        validate(Root, {"source": {"type": "text"}} | table, "It")
    return [line.strip() for line in str(caught.value).splitlines()[1:]]


def test_an_alias_and_its_key_meet_across_layers():
    lower = read_layer({"source": {"type": "hub", "width": 2}}, [Root])
    upper = read_layer({"source": {"breadth": 3}}, [Root])
    (override,) = override_layers(["source.breadth=4e0"], [Root])
    assert validate(Root, merge(lower, upper), "It").source.width == 3
    assert validate(Root, merge(lower, override), "It").source.width == 4
    with pytest.raises(InputError, match=r"source\.width and source\.breadth"):
        read_layer({"source": {"width": 2, "breadth": 3}}, [Root])


def test_paths_hold_no_labels_of_unions():
    assert faults(source={"type": "mix", "mix": [{"type": "hub", "width": "x"}]}) == [
        'source.mix[0].width = "x": expected an integer'
    ]
    assert faults(short={"type": "hub", "width": -1}) == [
        "short.width = -1: must be greater than or equal to 0"
    ]
    assert faults(source={"type": "hub", "files": ["a", 1]}) == [
        "source.files[1] = 1: expected a string"
    ]


@pytest.mark.parametrize(
    "source",
    [
        {"type": "hub", "token": 12345},
        {"type": "hub", "tokn": "12345"},
        {"type": "text", "token": "12345"},
        {"type": "hubb", "token": "12345"},
    ],
)
def test_errors_show_no_secret(source):
    (line,) = faults(source=source)
    assert "12345" not in line


def test_to_dict_holds_no_secret(load):
    class WithSecret(Config):
        hub: Hub

    config = WithSecret(**dict(load()), hub={"type": "hub", "token": "12345"})
    assert config.hub.token.get_secret_value() == "12345"
    assert config.to_dict()["hub"] == {"type": "hub", "token": None, "width": 1, "files": []}


def test_the_reference_walks_any_schema():
    text = reference.render(Root)
    assert "| `width` or `breadth` | int | `1` | How wide. |" in text
    assert "## `source.mix[]`\n\nTakes the keys of `source`." in text


def test_the_reference_describes_a_kind_of_table_once():
    text = reference.render()
    headings = [line for line in text.splitlines() if line.startswith("### ")]
    assert headings.count('### `type = "custom"`') == headings.count('### `type = "byte"`') == 1
    assert "These kinds are as under `dataset`: " in text


def test_the_key_reference_is_current():
    page = Path(__file__).parents[2] / "docs" / "keys.md"
    assert page.read_text(encoding="utf-8") == reference.render(), (
        "run: python -m ultrajax.config.reference > docs/keys.md"
    )
