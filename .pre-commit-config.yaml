# These use the tools that `pip install -e ".[dev]"` put in .venv, so they match CI's.
repos:
  - repo: local
    hooks:
      - { id: ruff-check, name: ruff check, entry: .venv/bin/ruff check --fix, language: system, types: [python] }
      - { id: ruff-format, name: ruff format, entry: .venv/bin/ruff format, language: system, types: [python] }
      - { id: mypy, name: mypy, entry: .venv/bin/mypy, language: system, files: ^bridge/, pass_filenames: false }
      - { id: imports, name: import contract, entry: .venv/bin/lint-imports, language: system, files: ^bridge/, pass_filenames: false }
