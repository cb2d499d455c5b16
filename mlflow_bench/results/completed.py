"""What a journal says is already done."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from mlflow_bench.record.events import (
    Event,
    Extended,
    LargestFound,
    Look,
    OnlyPrepared,
    Restarted,
    RoundEnd,
    RoundsChosen,
    Schedule,
    Skip,
    TrialEnd,
    TrialStart,
    Tried,
    Unprepared,
)
from mlflow_bench.record.settings import Settings


@dataclass
class Completed:
    """By variant id. Only whole rounds count: one that was cut short is repeated for all the variants of its case.

    `rounds_done` counts up to a variant's last round, and `looks` has the latest decision about it. `seconds` is
    the running time so far. `tries` and `largest` are from the search for the largest value.
    """

    rounds_done: dict[int, int] = field(default_factory=dict)
    looks: dict[int, Look] = field(default_factory=dict)
    extended: Extended | None = None
    schedules: dict[int, str] = field(default_factory=dict)
    dropped: set[int] = field(default_factory=set)
    profiled: set[int] = field(default_factory=set)
    rounds_chosen: dict[int, int] = field(default_factory=dict)
    seconds: float = 0.0
    tries: dict[int, list[Tried]] = field(default_factory=dict)
    largest: dict[int, float] = field(default_factory=dict)

    def is_done(self, variant: int, settings: Settings) -> bool:
        if variant in self.dropped:
            return True
        if look := self.looks.get(variant):
            return not look.going_on and (variant in self.profiled or not settings.profile)
        # Version 0.1.0 took no looks, and counted the profiler's trial as a round.
        wanted = self.rounds_chosen.get(variant, settings.rounds)
        return isinstance(wanted, int) and self.rounds_done.get(variant) == wanted + settings.profile


def read_completed(events: Iterable[Event]) -> Completed:
    completed = Completed()
    variants, statuses = {}, {}
    for event in events:
        match event:
            case TrialStart():
                variants[event.trial] = event.variant
            case TrialEnd():
                statuses[event.trial] = event.status
            case Schedule():
                completed.schedules.update(dict.fromkeys(event.variants, event.schedule))
            case RoundEnd(profiled=True):
                completed.profiled.update(event.variants)
            case RoundEnd():
                completed.rounds_done.update(dict.fromkeys(event.variants, event.round + 1))
                completed.dropped.update(variants[n] for n in event.trials if statuses[n] in ("failed", "skipped"))
                completed.seconds += event.seconds or 0.0
            case Look():
                completed.looks.update(dict.fromkeys(event.variants, event))
            case Extended():
                completed.extended, completed.seconds = event, 0.0
                for number in event.variants:
                    # The look at which they ended is taken again. One that is still ahead stays as it was planned.
                    if (look := completed.looks.get(number)) and not look.going_on:
                        completed.looks[number] = Look(look.done, event.variants, look.done, variants=event.variants)
            case Restarted():
                completed.dropped -= set(event.variants)
                for number in event.variants:
                    completed.rounds_done.pop(number, None)
                    completed.looks.pop(number, None)
            case RoundsChosen():
                completed.rounds_chosen.update(dict.fromkeys(event.variants, event.count))
            case Tried():
                completed.tries.setdefault(event.variant, []).append(event)
            case LargestFound() if event.value is not None:
                completed.largest[event.variant] = event.value
            case Skip() | OnlyPrepared() | Unprepared() | LargestFound():
                completed.dropped.add(event.variant)
    return completed
