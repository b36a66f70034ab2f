"""A Hugging Face model class, described so that one table serves import and export."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ultrajax.config.huggingface.rows import Row
from ultrajax.errors import InputError

Table = dict[str, Any]
"""Their `config.json`, or our `model` table with dotted keys."""


class Key(NamedTuple):
    """A key that both configs have."""

    theirs: str
    ours: str
    default: Any  # what transformers takes if the file omits it; None: both sides derive it alike
    values: Mapping[Any, Any] | None = None  # theirs -> ours, if they are spelled differently


class Rule(NamedTuple):
    """What a `Key` cannot say. Each function is given one side's table and fills in the other.

    `read` gives `layers` with an entry for every layer. `write` is given `spelled_out` keys.
    """

    read: Callable[[Table], Table]
    write: Callable[[Table], Table] = lambda _: {}


@dataclasses.dataclass(frozen=True)
class Family:
    model_type: str
    class_name: str
    keys: Sequence[Key]
    implied: Table
    """The values of our keys that the class has no option for."""
    required: Table
    """Their options that we support only at their default."""
    rules: Sequence[Rule]
    tensors: Sequence[Row] | Callable[[Any], Sequence[Row]]
    """Or a function of our `model` table, if a form depends on a size."""
    defaults: Table = dataclasses.field(default_factory=dict)
    """Of their keys that only the rules read."""
    spellings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Other names that transformers takes for their keys, and the one used here for each."""
    wrappers: Sequence[str] = ()
    """The `model_type` of models that also see images, and have this as their `text_config`."""

    def read(self, theirs: Table) -> Table:
        """Our keys. Raises InputError, with a line for each option that we do not support."""
        respelled = {
            usual: theirs[other] for other, usual in self.spellings.items() if other in theirs
        }
        theirs = self.defaults | {key.theirs: key.default for key in self.keys} | theirs | respelled
        faults = list(self._unsupported(theirs))
        ours = dict(self.implied)
        origins: dict[str, str] = {}
        for key in self.keys:
            value = theirs[key.theirs]
            if key.values is not None:
                if value not in list(key.values):
                    faults.append(unsupported(key.theirs, value, *key.values))
                    continue
                value = key.values[value]
            origin = origins.setdefault(key.ours, key.theirs)
            if ours.setdefault(key.ours, value) != value:
                faults.append(f"{key.theirs} must equal {origin}")
        layers = []
        for rule in self.rules:
            try:
                ours |= rule.read(theirs)
            except InputError as error:
                faults.append(str(error))
            layers += [ours.pop("layers")] if "layers" in ours else []
        if faults:
            raise InputError("\n  ".join(faults))
        return ours | {"layers": _pattern(layers)}

    def write(self, ours: Table) -> Table:
        """The nearest config of this class. Reading it back shows whether anything was lost."""
        theirs: Table = {"architectures": [self.class_name], "model_type": self.model_type}
        for key in self.keys:
            value = ours.get(key.ours)
            if key.values is not None:
                value = next((k for k, v in key.values.items() if v == value), key.default)
            theirs[key.theirs] = value
        for rule in self.rules:
            theirs |= rule.write(ours)
        return theirs

    def rows(self, model: Any) -> Sequence[Row]:
        return self.tensors(model) if callable(self.tensors) else self.tensors

    def _unsupported(self, theirs: Table) -> Iterator[str]:
        required = {"architectures": [self.class_name], "is_causal": True} | self.required
        for name, value in required.items():
            if theirs.get(name) not in (None, value):
                yield unsupported(name, theirs[name], value)
        if theirs.get("quantization_config"):
            yield "quantization_config is not supported: import the unquantized model"


def unsupported(name: str, value: Any, *choices: Any) -> str:
    options = " or ".join(map(json.dumps, choices))
    return f"{name} = {json.dumps(value)} is not supported, only {options}"


def layer_types(theirs: Table, meanings: Mapping[str, Any], name: str = "layer_types") -> list[Any]:
    """What each entry of a list of kinds of layer means. Empty if there is no such list."""
    kinds = theirs.get(name) or []
    for kind in kinds:
        if kind not in meanings:
            raise InputError(unsupported(f"an entry of {name}", kind, *meanings))
    if kinds and len(kinds) != (count := theirs.get("num_hidden_layers", len(kinds))):
        raise InputError(f"{name} has {len(kinds)} entries, but num_hidden_layers = {count}")
    return [meanings[kind] for kind in kinds]


def _pattern(lists: Sequence[Sequence[Table]]) -> list[Table]:
    """Joins what several rules say of each layer, and keeps the least that repeats to give it."""
    layers = [
        {key: value for part in parts for key, value in part.items()}
        for parts in zip(*lists, strict=True)
    ]
    period = next((n for n in range(1, len(layers)) if layers[n:] == layers[:-n]), len(layers))
    return layers[:period] if any(layers) else []
