#!/usr/bin/env bash
# Format, lint and type-check. With --check, change nothing and fail if anything is off.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

case "${1:-}" in
  "") format=(ruff format) lint=(ruff check --fix) ;;
  --check) format=(ruff format --check) lint=(ruff check) ;;
  *) echo "usage: ./format.sh [--check]" >&2; exit 4 ;;
esac

# The lint group alone, so that this needs neither vLLM nor torch.
run() { uv run --quiet --isolated --only-group lint "$@"; }
run "${format[@]}"
run "${lint[@]}"
run mypy
run lint-imports --no-cache
