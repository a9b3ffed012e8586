# The hooks run the tools in .venv, so a commit is checked by the same versions as .ci/run.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        language: system
        entry: scripts/in_venv.sh ruff check --fix --force-exclude
        types_or: [python, pyi]
        require_serial: true
      - id: ruff-format
        name: ruff format
        language: system
        entry: scripts/in_venv.sh ruff format --force-exclude
        types_or: [python, pyi]
        require_serial: true
      - id: mypy
        name: mypy
        language: system
        entry: scripts/in_venv.sh mypy
        files: \.pyi?$|^pyproject\.toml$
        pass_filenames: false
      - id: lint-imports
        name: import-linter
        language: system
        entry: scripts/in_venv.sh lint-imports
        files: ^lhotse_chunkstore/.*\.py$|^pyproject\.toml$
        pass_filenames: false
      - id: clang-format
        name: clang-format
        language: system
        entry: scripts/in_venv.sh clang-format -i
        files: \.[ch]$
        require_serial: true
