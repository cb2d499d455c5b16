"""Writing a result as one parent run with a child per case and variant. Doing it again adds nothing."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from mlflow_bench.results.layout import Layout
from mlflow_bench.results.model import Result, VariantResult
from mlflow_bench.store import links, records, views
from mlflow_bench.store.batches import Batches
from mlflow_bench.store.connection import Store
from mlflow_bench.store.destination import Destination
from mlflow_bench.store.errors import StoreError, TooLarge
from mlflow_bench.store.parent import ParentRun, stale_tags
from mlflow_bench.temporary import TemporaryFolder

_UPLOADED = "bench.uploaded"
_INTERRUPTIONS = "bench.interruptions"
_PARENT = "mlflow.parentRunId"


class BenchmarkRuns:
    """One benchmark's runs in one store. They are found by their tags, so none is made twice."""

    def __init__(self, store: Store, result: Result, destination: Destination, *, is_new: bool = False) -> None:
        """Opening the parent also shows that we may write. `is_new` saves looking for it."""
        self._store = store
        self._client = store.client
        self._batches = Batches(store)
        self._children: dict[tuple[str, str], str] = {}
        self._sent_rounds: set[tuple[str, int]] = set()
        self.parent = ParentRun(store, self._batches, result, destination, is_new)

    def has_all_of(self, result: Result) -> bool:
        return self.parent.tags.get(_UPLOADED) == _edition(result)

    def has_later_than(self, result: Result) -> bool:
        """Whether the benchmark went on in this store after `result` was written."""
        info = self.parent.info
        return _UPLOADED in self.parent.tags and (
            info.status == "RUNNING" or (info.end_time or 0) > records.last_time_ms(result)
        )

    def with_runs(self, result: Result) -> Result:
        """The result with this store's run ids. Children that are missing are made."""
        parent = self.parent
        # Some scripts' files have no time, and points need one that stays the same.
        result = result.model_copy(update={"started_at": result.started_at or parent.info.start_time / 1000})
        with self._store.reaching("create the variants' runs"):
            if any(_key(each) not in self._children for each in result.variants):
                self._open_children(result)
        variants = [each.model_copy(update={"run_id": self._children[_key(each)]}) for each in result.variants]
        return result.model_copy(
            update={"run_id": parent.run_id, "experiment_id": parent.experiment_id, "variants": variants}
        )

    def reopen(self, result: Result) -> None:
        """Show a resumed benchmark as running."""
        # First, so that `sync` ends the runs again wherever this is cut short.
        self.parent.set_tags({_UPLOADED: "resumed"})
        result = self.with_runs(result)
        with self._store.reaching("reopen the runs"):
            self.parent.set_status("RUNNING")
            for each in result.variants:
                if each.status == "interrupted":
                    self._client.update_run(each.run_id, status="RUNNING")

    def send_rounds(self, result: Result) -> None:
        """The series of whole rounds. MLflow cannot take a point back, and `resume` repeats any other round."""
        result = self.with_runs(result)
        for variant in () if _may_step_back(result) else result.variants:
            run_id = str(variant.run_id)
            new = [each for each in variant.rounds if each.whole and (run_id, each.round) not in self._sent_rounds]
            self._batches.points(run_id, chain.from_iterable(records.round_points(result, variant, r) for r in new))
            self._sent_rounds |= {(run_id, each.round) for each in new}

    def finish(self, result: Result, layout: Layout) -> None:
        """Send all of it, attach the folder's files, and end the runs. `result` is from `with_runs`."""
        self.send_rounds(result)
        ended = records.last_time_ms(result)
        with self._store.reaching("log the results"):
            for variant, tags in zip(result.variants, records.variant_tags(result), strict=True):
                self._fill(result, variant, tags)
                self._log_datasets(str(variant.run_id), [variant])
                self._client.set_terminated(variant.run_id, records.RUN_STATUS[variant.status], ended)
            self.parent.describe(result)
            if not self.parent.is_guest:
                self._log_datasets(self.parent.run_id, result.variants)
            self.parent.set_status(records.RUN_STATUS[result.status], ended)
        views.furnish(self._store, result, links.benchmarks(self._store, self.parent.experiment_id))
        # Last, as artifacts may lie in a store of their own that fails by itself.
        with self._store.reaching("attach the files"):
            self._attach(result, layout)
        self.parent.set_tags({_UPLOADED: _edition(result)})

    def cancel(self, reason: str) -> None:
        with suppress(StoreError), self._store.reaching("end the run"):
            self.parent.cancel(reason)

    def _open_children(self, result: Result) -> None:
        parent = self.parent
        for run in self._store.search([parent.experiment_id], {"bench.id": result.id, "bench.role": "variant"}):
            tags = run.data.tags
            self._children[tags.get("bench.case", ""), tags["bench.variant"]] = run.info.run_id
            if tags.get(_PARENT) != parent.run_id:  # Its first parent was deleted.
                self._client.set_tag(run.info.run_id, _PARENT, parent.run_id)
        for variant in result.variants:
            if _key(variant) not in self._children:
                tags = records.opening_tags(result, variant) | {_PARENT: parent.run_id}
                run = self._client.create_run(
                    parent.experiment_id, records.milliseconds(result.started_at), tags, variant.title[:250]
                )
                self._children[_key(variant)] = run.info.run_id

    def _fill(self, result: Result, variant: VariantResult, tags: dict[str, str]) -> None:
        run_id = str(variant.run_id)
        stored = self._client.get_run(run_id).data
        # What is known at an interruption is kept apart from what a resume makes of it, by a number.
        interruptions, now = stored.tags.get(_INTERRUPTIONS, "").split(), str(records.last_time_ms(result))
        number = interruptions.index(now) if now in interruptions else len(interruptions)
        if result.status == "interrupted" and now not in interruptions:
            tags[_INTERRUPTIONS] = " ".join([*interruptions, now])
        self._batches.tags(run_id, tags)
        for name in stale_tags(stored.tags, tags):
            self._client.delete_tag(run_id, name)
        # A param cannot be changed, so it waits until what took effect is known.
        if variant.status != "interrupted" or (variant.fingerprint and not _may_step_back(result)):
            self._batches.params(run_id, {k: v for k, v in records.params(variant).items() if k not in stored.params})
        self._batches.points(run_id, ((k, v, at, number) for k, v, at, _ in records.summary_points(result, variant)))
        for cut in (each for each in variant.rounds if not each.whole):
            points = records.round_points(result, variant, cut)
            self._batches.points(run_id, ((f"interrupted/{number + 1}/{k}", v, at, step) for k, v, at, step in points))

    def _log_datasets(self, run_id: str, variants: Sequence[VariantResult]) -> None:
        """Log the data as MLflow's own inputs. The tags have the same facts, so a server may refuse these."""
        from mlflow.entities import Dataset, DatasetInput, InputTag

        context = [InputTag("mlflow.data.context", "benchmark")]
        inputs = [
            DatasetInput(Dataset(name, digest, "code", json.dumps({"tags": {"mlflow.source.name": source}})), context)
            for name, digest, source in records.datasets(variants)
        ]
        if inputs:
            with suppress(StoreError), self._store.reaching("log the datasets"):
                self._client.log_inputs(run_id, inputs)

    def _attach(self, result: Result, layout: Layout) -> None:
        """A file that is too large does not hold up the others."""
        refused = None
        for run_id, path, folder in self._files(result, layout):
            try:
                with self._store.reaching(f"attach {path.name} ({_size_kib(path):,.0f} KiB)"):
                    self._client.log_artifact(run_id, str(path), folder)
            except TooLarge as error:
                refused = refused or error
        for variant in result.variants:
            if tables := {f"{name}.json": rows for name, rows in variant.tables.items() if rows}:
                self._attach_tables(str(variant.run_id), tables)
        if refused:
            raise refused

    def _files(self, result: Result, layout: Layout) -> Iterator[tuple[str, Path, str | None]]:
        """Each file or folder, with its run and the artifact folder there."""
        folder = self.parent.choose_folder(layout, is_first_upload=_UPLOADED not in self.parent.tags)
        yield from ((self.parent.run_id, path, folder) for path in layout.attachments())
        for number, variant in enumerate(result.variants):
            yield from ((str(variant.run_id), path, None) for path in sorted(layout.artifacts(number).glob("*")))
            if variant.status == "failed":
                own = layout.output(number, 0).parent
                for path in sorted(own.iterdir() if own.is_dir() else layout.outputs.glob("prepare-*")):
                    yield str(variant.run_id), path, "output"

    def _attach_tables(self, run_id: str, tables: dict[str, list[dict[str, Any]]]) -> None:
        """Write what `log_table` writes. That appends when it is repeated, and a kill leaves its temporary folder."""
        with TemporaryFolder() as folder:
            for name, rows in tables.items():
                columns = list(dict.fromkeys(column for row in rows for column in row))
                table = {"columns": columns, "data": [[row.get(column) for column in columns] for row in rows]}
                (folder / name).write_bytes(to_json(table, inf_nan_mode="null"))
                self._client.log_artifact(run_id, str(folder / name))
        listed = [{"path": name, "type": "table"} for name in tables]
        self._client.set_tag(run_id, "mlflow.loggedArtifacts", json.dumps(listed))


def _may_step_back(result: Result) -> bool:
    """Until it ends, a search may void its rounds and take a smaller value."""
    return bool(result.settings.largest) and result.status == "interrupted"


def _size_kib(path: Path) -> float:
    return sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file()) / 1024


def _key(variant: VariantResult) -> tuple[str, str]:
    return records.fit(variant.case_label), records.fit(variant.name)


def _edition(result: Result) -> str:
    """Changes when a resume adds to the benchmark."""
    return f"{result.status}, {sum(len(each.rounds) for each in result.variants)} trials, ended {result.ended_at}"
