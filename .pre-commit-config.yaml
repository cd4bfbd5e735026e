# The hooks use the programs of the active environment, so they are the versions that CI uses.
repos:
  - repo: local
    hooks:
      - {id: ruff-check, name: ruff check, entry: ruff check --fix, language: system, types: [python]}
      - {id: ruff-format, name: ruff format, entry: ruff format, language: system, types: [python]}
      - {id: mypy, name: mypy, entry: mypy, language: system, files: ^src/, pass_filenames: false}
      - {id: layers, name: layers, entry: lint-imports, language: system, files: ^src/, pass_filenames: false}
