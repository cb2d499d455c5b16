#!/usr/bin/env bash
# Fail a pull request that makes a step over 5% slower, or memory over 2% larger.
#
#   pull_request_gate.sh WORKLOAD BASE_REF [more options]
#
# Both commits are measured in one benchmark, so the CI machine's drift cancels. The exit status is 3 for a
# regression. benchmark.md is for a comment on the pull request, and then names the lines that got slower.
set -u
workload=$1 base=$2
shift 2

rm -f benchmark.json benchmark.md
mlflow-bench run "$workload" --vary "git_ref=$base,HEAD" --profile_on_failure \
  --gate step_ms:5%,peak_memory_mib:2% --output benchmark.json "$@"
status=$?
[ -f benchmark.json ] && mlflow-bench report benchmark.json --output benchmark.md >/dev/null
exit $status
