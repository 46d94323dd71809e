# shellcheck shell=bash
: "${state:?}"
install_environment lint environment-lint.yml

files=("$@")
if ((${#files[@]} == 0)); then mapfile -t files < <(sources); fi
for file in "${files[@]}"; do
  case $file in
    *.cc | *.h) "$state/lint/bin/clang-format" -i "$file" ;;
    *.bazel | *.bzl | *WORKSPACE) "$state/lint/bin/buildifier" "$file" ;;
    *.proto) "$state/lint/bin/buf" format --disable-symlinks --write "$file" ;;
    *.py)
      "$state/lint/bin/ruff" check --quiet --fix --select I "$file"
      "$state/lint/bin/ruff" format --quiet "$file"
      ;;
  esac
done
