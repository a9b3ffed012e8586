#!/usr/bin/env bash
# The checks that run no code of ours: style, types, layers and the GitHub workflows. It changes no file.
source "$(dirname "$0")/environment.sh"
set_up dev
cd "$ROOT"

ruff check .
ruff format --check .
mypy
lint-imports
find lhotse_chunkstore tests -name '*.[ch]' -exec clang-format --dry-run --Werror {} +
pre-commit validate-config .pre-commit-config.yaml

# With shellcheck on the PATH, actionlint also checks the shell code inside the workflows.
tools=$ROOT/build/workflow-tools
[ -x "$tools/bin/actionlint" ] || create_conda_environment "$tools" actionlint shellcheck
PATH="$tools/bin:$PATH" actionlint .github/workflows/*.yml
echo "actionlint found nothing"
