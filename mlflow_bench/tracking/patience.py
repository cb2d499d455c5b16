"""A time limit on every call to a server. MLflow's own would let one call block for minutes."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from mlflow_bench.redaction import redact
from mlflow_bench.tracking.errors import Unreachable

_LONGEST_CALL_S = 900


def _begin(call: Callable[[], Any]) -> "Future[Any]":
    """In a daemon thread: an executor's threads would be waited for at exit."""
    future: Future[Any] = Future()

    def work() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


class PatientClient:
    """An `MlflowClient` that waits for a slow call only while the server still answers a quick one."""

    def __init__(self, client: Any, uri: str, patience_s: float) -> None:
        self._client = client
        self._uri = uri
        self._patience_s = patience_s

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, getattr(self._client, name))

    def _call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = _begin(partial(method, *args, **kwargs))
        deadline = time.monotonic() + _LONGEST_CALL_S
        while not wait([call], self._patience_s).done:
            ping = _begin(partial(self._client.get_experiment, "0"))
            if not wait([call, ping], self._patience_s, "FIRST_COMPLETED").done or time.monotonic() > deadline:
                raise Unreachable(f"{redact(self._uri)} does not answer")
        return call.result()
