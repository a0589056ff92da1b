#!/usr/bin/env bash
# A CI job for a GPU runner. It fails if an engine is wrong, or is worse than in the accepted run.
#   examples/project/ci.sh STATE [FLAG...]
# STATE is a folder that outlives the job, such as the runner's cache. Publish reports/ as the job's artifacts.
set -euo pipefail

state=$1
flags=("${@:2}")
if [[ -f $state/baseline.json ]]; then
  flags+=(--baseline "$state/baseline.json")
fi

mkdir -p reports
mgym make -f "$(dirname "$0")/mgym.toml" -o "$state/engines" "${flags[@]}" \
  --junit reports/junit.xml --report reports/make.html --json > reports/make.json

# The first run that passes stays the baseline, so that small losses cannot add up. Delete it to accept a new one.
[[ -f $state/baseline.json ]] || cp reports/make.json "$state/baseline.json"
