"""`{name}` in a program's arguments, which is a parameter once the user gives `name` a value."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from mlflow_bench.record.params import normalize, spell

# Neither `${x}` nor `{{x}}` is one, and JSON has quotes inside its braces.
_PLACEHOLDER = re.compile(r"(?<![${])\{([A-Za-z_][A-Za-z0-9_-]*)\}")
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'"\\])+""", re.DOTALL)


def names_in(value: Any) -> Iterator[str]:
    """Find what looks like a placeholder, in text or anywhere in lists and mappings."""
    if isinstance(value, str):
        yield from map(normalize, _PLACEHOLDER.findall(value))
    elif isinstance(value, (list, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from names_in(each)


@dataclass(frozen=True)
class Placeholders:
    """Those of one variant.

    Attributes:
        texts: The parameters in which they stand. Each holds words that are quoted as for a shell.
        values: What each stands for.
        added: Those that are neither a field of the workload's config nor a setting.
    """

    texts: tuple[str, ...] = ()
    values: dict[str, Any] = field(default_factory=dict)
    added: tuple[str, ...] = ()

    def config_params(self, params: dict[str, Any]) -> dict[str, Any]:
        """Turn a variant's params into those that its workload gets."""
        filled = {name: _SHELL_WORD.sub(self._fill_word, params[name]) for name in self.texts if params[name]}
        return {name: value for name, value in (params | filled).items() if name not in self.added}

    def fill(self, text: str) -> str:
        return _PLACEHOLDER.sub(lambda found: spell(self.values.get(normalize(found[1]), found[0])), text)

    def _fill_word(self, word: re.Match[str]) -> str:
        """A value stays inside its word, whatever it holds. A word that comes out empty is left out."""
        if self.values.keys().isdisjoint(names_in(word[0])):
            return word[0]
        filled = self.fill("".join(shlex.split(word[0])))
        return shlex.quote(filled) if filled else ""
