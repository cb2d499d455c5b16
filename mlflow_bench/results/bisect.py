"""What `bisect` asked and found. Commits are given by their full ids."""

from dataclasses import dataclass, field
from typing import Literal

Purpose = Literal["ends", "search", "confirm"]


@dataclass(frozen=True)
class Question:
    """Is the commit `after` worse than `before` by more than the factor 1 + `limit`?"""

    before: str
    after: str
    limit: float
    purpose: Purpose


@dataclass(frozen=True)
class Answer:
    """`ratio` is after / before, and `ci` its interval. It is `per` a unit of work if the steps differ in size.

    `broken` says why a commit gave no sound figure. `unsettled`: the rounds ended with neither a yes nor a no.
    """

    question: Question
    worse: bool = False
    ratio: float | None = None
    ci: tuple[float, float] | None = None
    rounds: int = 0
    broken: dict[str, str] = field(default_factory=dict)
    per: str | None = None
    unsettled: bool = False


@dataclass(frozen=True)
class Culprit:
    """`commit` is worse than `before`. `suspects` lie between the two, and could not be told apart from it."""

    commit: str
    before: str
    ratio: float
    ci: tuple[float, float]
    suspects: list[str]
    per: str | None = None

    @property
    def case_label(self) -> str:
        """The case of the result that holds the rounds which confirmed it."""
        return self.commit[:10]


@dataclass(frozen=True)
class Bisect:
    """`commits` go from the good one to the bad one, along first parents. `answers` are in the order of asking."""

    metric: str
    commits: list[str]
    subjects: dict[str, str] = field(default_factory=dict)
    answers: list[Answer] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    culprits: list[Culprit] = field(default_factory=list)
