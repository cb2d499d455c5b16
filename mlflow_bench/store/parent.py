"""A benchmark's parent run. It may be the user's own, and whatever they set on it stays as they set it."""

import hashlib
from contextlib import suppress
from typing import Any

from mlflow_bench.results.layout import Layout
from mlflow_bench.results.model import Result
from mlflow_bench.store import records
from mlflow_bench.store.batches import Batches
from mlflow_bench.store.connection import Store
from mlflow_bench.store.destination import Destination
from mlflow_bench.store.errors import NotFound

_OWNER = "bench.owner"
_NOTE = "mlflow.note.content"
_NOTE_DIGEST = "bench.note_digest"
_ENTRY_POINT = "mlflow.project.entryPoint"
_OWN_FOLDER = "mlflow-bench"
_MAY_GO_STALE = (
    "bench.reason",
    "bench.warnings",
    "bench.verdict",
    "bench.gate",
    "bench.best",
    "bench.best.tied",
    records.ANSWER_TAG,
    records.MARKS_TAG,
    records.OUTPUT_TAG,
)


class ParentRun:
    """The run that was given, or else the one that has the benchmark's id, or else a new one.

    Attributes:
        is_guest: Someone else started it, so we add tags and files, and never name, describe or end it.
        tags: As they were when last read, with those that we have set since.
    """

    def __init__(self, store: Store, batches: Batches, result: Result, destination: Destination, is_new: bool) -> None:
        self._store = store
        self._client = store.client
        self._batches = batches
        self._is_created = False
        given = self._given_run(destination.run_id)
        with store.reaching("start a run"):
            # One run may be given to several benchmarks, and only the first can be that run.
            if _is_active(given) and given.data.tags.get("bench.id", result.id) == result.id:
                run = given
            else:
                tags = {"bench.id": result.id, "bench.role": "benchmark"}
                found = None if is_new else next(store.search(store.all_experiments(), tags), None)
                run = found or self._create(result, destination, given)
            self.info, self.tags = run.info, dict(run.data.tags)
            self.run_id, self.experiment_id = str(run.info.run_id), str(run.info.experiment_id)
            if "bench.id" not in self.tags:
                self.is_guest = destination.joined or _ENTRY_POINT not in self.tags
                self._adopt(result)
            elif _OWNER in self.tags:
                self.is_guest = self.tags[_OWNER] == "user"
            else:  # Version 0.1.0 did not say.
                began_with_it = records.milliseconds(result.started_at) in (None, run.info.start_time)
                self.is_guest = not began_with_it and (destination.joined or _ENTRY_POINT not in self.tags)

    def set_tags(self, tags: dict[str, str]) -> None:
        self._batches.tags(self.run_id, tags)
        self.tags |= tags

    def describe(self, result: Result) -> None:
        """Add the verdict, the machine and the best figures."""
        tags = records.parent_tags(result)
        self._read_tags()
        for name in stale_tags(self.tags, tags):
            self._client.delete_tag(self.run_id, name)
        self._write_note(tags.pop(_NOTE))
        facts = {f"bench.{name}" for name in result.provenance} | {"bench.model"}
        theirs = {name for name in self.tags if not name.startswith("bench.") or (self.is_guest and name in facts)}
        self.set_tags({name: value for name, value in tags.items() if name not in theirs})
        if not self.is_guest:
            self._batches.points(self.run_id, records.parent_points(result))

    def set_status(self, status: str, ended_ms: int | None = None) -> None:
        if self.is_guest:
            return
        if status == "RUNNING":
            self._client.update_run(self.run_id, status=status)
        else:
            self._client.set_terminated(self.run_id, status, ended_ms)

    def cancel(self, reason: str) -> None:
        """The benchmark was refused before any trial. A run that we made is removed, and the user's is let go."""
        if self.is_guest:
            for name in ("bench.id", "bench.role", _OWNER):
                self._client.delete_tag(self.run_id, name)
            return
        self._read_tags()
        self._write_note(records.description(reason))
        self.set_tags({"bench.status": "failed"})
        self.set_status("FAILED")
        if self._is_created:
            self._client.delete_run(self.run_id)

    def choose_folder(self, layout: Layout, *, is_first_upload: bool) -> str | None:
        """For our artifacts. MLflow replaces one without a word, and the user's run may have a `result.json` too."""
        if self.is_guest and is_first_upload and records.FOLDER_TAG not in self.tags:
            theirs = {each.path.lower() for each in self._client.list_artifacts(self.run_id)}
            clashes = any(path.name in theirs for path in layout.attachments())
            # Noted either way: after a broken upload, our own files would pass for theirs.
            self.set_tags({records.FOLDER_TAG: _OWN_FOLDER if clashes else ""})
        return self.tags.get(records.FOLDER_TAG) or None

    def _given_run(self, run_id: str | None) -> Any:
        with suppress(NotFound), self._store.reaching("read the parent run"):
            return self._client.get_run(run_id) if run_id else None
        return None

    def _create(self, result: Result, destination: Destination, given: Any) -> Any:
        # Also a deleted run's experiment: its variants' runs may still be there, and are taken over.
        if given and self._client.get_experiment(given.info.experiment_id).lifecycle_stage == "active":
            experiment_id = given.info.experiment_id
        else:
            # An experiment's id means something only in the store that gave it.
            meant = destination.experiment_id if destination.is_in(self._store.uri, self._store.workspace) else None
            experiment_id = self._store.experiment_id(destination.experiment_name, meant)
        tags = records.opening_tags(result) | {_OWNER: "mlflow-bench"}
        if _is_active(given):
            tags["mlflow.parentRunId"] = given.info.run_id
        self._is_created = True
        return self._client.create_run(experiment_id, records.milliseconds(result.started_at), tags, _name(result))

    def _adopt(self, result: Result) -> None:
        if self.is_guest:
            self.set_tags({"bench.id": result.id, "bench.role": "benchmark", _OWNER: "user"})
            return
        # Read again, as `mlflow run` sets --run-name only once it has started us.
        if _is_made_up(self._client.get_run(self.run_id).info.run_name):
            self._client.update_run(self.run_id, name=_name(result))
        ours = {k: v for k, v in records.opening_tags(result).items() if k.startswith("bench.") or k not in self.tags}
        self.set_tags({_OWNER: "mlflow-bench"} | ours)

    def _read_tags(self) -> None:
        """The user may have written on the run since it was opened."""
        self.tags = dict(self._client.get_run(self.run_id).data.tags)

    def _write_note(self, text: str) -> None:
        note = self.tags.get(_NOTE, "")
        if _OWNER in self.tags or _NOTE_DIGEST in self.tags:
            is_ours = self.tags.get(_NOTE_DIGEST) == _digest(note)
        else:  # Version 0.1.0 kept no digest, and its notes began like this.
            is_ours = "bench.status" in self.tags and note.startswith(("#", "No two variants"))
        if not self.is_guest and (is_ours or not note):
            self.set_tags({_NOTE: text, _NOTE_DIGEST: _digest(text)})


def stale_tags(stored: dict[str, str], new: dict[str, str]) -> list[str]:
    """Those that an earlier ending of the benchmark left, and its resumption has no use for."""
    return [name for name in _MAY_GO_STALE if name in stored and name not in new]


def _is_active(run: Any) -> bool:
    return run is not None and run.info.lifecycle_stage == "active"


def _digest(text: str) -> str:
    return hashlib.sha256(text.strip().encode()).hexdigest()[:12]


def _name(result: Result) -> str:
    host = result.provenance.get("host")
    return str(result.settings.run_name or (f"{result.workload} on {host}" if host else result.workload))[:250]


def _is_made_up(name: str | None) -> bool:
    """Whether MLflow drew it from its word lists, as `placid-owl-42`. They are private, so it may not tell."""
    from mlflow.utils import name_utils

    words = (name or "").split("-")
    return not name or (
        len(words) == 3
        and words[0] in getattr(name_utils, "_GENERATOR_PREDICATES", ())
        and words[1] in getattr(name_utils, "_GENERATOR_NOUNS", ())
        and words[2].isdigit()
    )
