# `pre-commit install` runs the Makefile's own linters before each commit, at the versions that CI uses.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, import-linter and mypy
        entry: make lint-linux
        language: system
        files: \.py$|^pyproject\.toml$
        pass_filenames: false
