# The linters. They live apart because clang-tools needs a newer LLVM than XLA's headers accept.
channels: [conda-forge, nodefaults]
dependencies:
  - clang-tools=22.1.0
  - clang-22=22.1.0
  - buf=1.66.0
  - buildifier=8.5.1
  - ruff=0.16.9
  - mypy=1.20.0
  - shellcheck=0.11.0
  - python=3.12
