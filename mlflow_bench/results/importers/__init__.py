"""Reading result files: our own, other tools', and those of the stand-alone scripts that the workloads replace."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mlflow_bench.errors import Refusal
from mlflow_bench.record.params import case_label, spell
from mlflow_bench.record.tool_results import NoMeasurement, ToolResult, read_tool_results
from mlflow_bench.redaction import redact_all
from mlflow_bench.results.importers import scripts
from mlflow_bench.results.journal import SCHEMA
from mlflow_bench.results.model import Result, Round, VariantResult
from mlflow_bench.results.stored import upgraded
from mlflow_bench.results.summary import fingerprint

MAX_BYTES = 2**30
_KINDS = (
    "give a result.json of mlflow-bench, the JSON of llama-bench, vllm bench serve, SGLang or AIPerf, "
    "or a result file of the speculator, moe_optimizer, generate or pretrain script"
)


def read_result(path: Path) -> Result:
    data = _read_json(path)
    try:
        if isinstance(data, dict) and "schema" in data and "variants" in data:
            return upgraded(_our_own(data))
        if measured := read_tool_results([redact_all(data)]):
            return _of_a_tool(measured, f"import-{_digest(data)}")
        for recognises, convert in scripts.FORMATS:
            if recognises(data):
                return convert(redact_all(data), f"import-{_digest(data)}")
    except Refusal as refusal:
        raise Refusal(f"{path}: {refusal}") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise Refusal(
            f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}; get a whole copy"
        ) from None
    except KeyError as error:
        raise Refusal(f"{path} is incomplete: it lacks {error}; get a whole copy") from None
    except NoMeasurement as error:
        raise Refusal(f"{path}: {error}; run the tool again") from None
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise Refusal(f"{path} has a value of the wrong kind ({error}); get an unedited copy") from None
    raise Refusal(f"{path} is JSON of another kind; {_KINDS}")


def _our_own(data: dict[str, Any]) -> Result:
    if isinstance(data["schema"], int) and data["schema"] > SCHEMA:
        raise Refusal(
            f"it has the newer schema {data['schema']}, and this version reads {SCHEMA}; upgrade mlflow-bench"
        )
    result = Result.model_validate(data if "id" in data else data | {"id": f"import-{_digest(data)}"})
    if not result.variants:
        raise Refusal("it has no variants; get a whole copy")
    return result


def _digest(data: Any) -> str:
    """Of the content, so that a copy under another name, or with other line ends, is the same result."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:24]


def _read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise Refusal(
                f"{path} is over 1 GiB, the limit for a result file; benchmark fewer steps or cases at a time"
            )
        content = path.read_bytes()
        return json.loads(content)  # From bytes it finds the encoding, with or without a BOM.
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}; check the path") from None
    except json.JSONDecodeError as error:
        text = error.doc.strip()
        if not text:
            raise Refusal(f"{path} is empty; {_KINDS}") from None
        if error.msg == "Extra data":
            with suppress(ValueError, RecursionError):  # llama-bench and vLLM can write one result a line.
                return [json.loads(line) for line in re.split("[\r\n]", text) if line.strip()]
        if text[0] not in "{[" or error.msg == "Extra data":
            raise Refusal(f"{path} is not one JSON value, so it is of another kind; {_KINDS}") from None
        at_end = error.msg.startswith("Unterminated") or not set(error.doc[error.pos :]) & set("}]")
        what = "is truncated" if at_end else f"is not valid JSON ({error.msg})"
        raise Refusal(f"{path} {what} at line {error.lineno}; get a whole copy") from None
    except (UnicodeDecodeError, RecursionError):
        raise Refusal(f"{path} is not JSON text, so it is of another kind; {_KINDS}") from None


def _of_a_tool(measured: Sequence[ToolResult], id: str) -> Result:
    """Those that differ in their load are cases, and those that differ in anything else are variants.

    A file holds one run of each, so it gives ratios and no verdict. A configuration that it repeats is numbered.
    """
    names, cases = _differences([each.params for each in measured]), _differences([each.load for each in measured])
    repeats: Counter[str] = Counter()
    variants = []
    for each, own, case in zip(measured, names, cases, strict=True):
        if "model" in own:
            own.pop("model_type", None)
        repeats[title := case_label(own | case)] += 1
        variants.append(_variant(each, own | ({"repeat": repeats[title]} if repeats[title] > 1 else {}), case))
    tool = measured[0].tool
    return Result(id=id, workload=tool, status="finished", variants=variants, provenance={"imported_from": tool})


def _variant(measured: ToolResult, own: dict[str, Any], case: dict[str, Any]) -> VariantResult:
    params = measured.params | measured.load
    identity = {"workload": measured.tool, **{f"params.{name}": spell(value) for name, value in params.items()}}
    identity |= {name: measured.facts[name] for name in ("cpu", "accelerators_used") if name in measured.facts}
    return VariantResult(
        name=case_label(own) or "default",
        values=own,
        case=case,
        case_label=case_label(case),
        status="finished",
        params=params,
        metrics=measured.metrics,
        identity=identity,
        fingerprint=fingerprint(identity),
        provenance=measured.facts,
        warnings=measured.warnings,
        doubts=measured.doubts,
        rounds=[Round(round=0, status="finished", metrics=measured.metrics)],
    )


def _differences(rows: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Each row without what all of them share."""
    return [{key: value for key, value in row.items() if any(each.get(key) != value for each in rows)} for row in rows]
