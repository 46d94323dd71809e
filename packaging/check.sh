#!/usr/bin/env bash
# usage: check.sh CHECKOUT [CHECK]...
# Uses the installed packages as a user would. `./dev check-install` runs it in a scratch folder that
# holds two environments: `runtime` with the daemon and JAX, and `build` with the client and compilers.
set -euo pipefail

checkout=$1
shift
checks=(files versions demo jax cmake pkg-config bazel)
if (($# > 0)); then checks=("$@"); fi

runtime=$PWD/runtime
build=$PWD/build
export CXX=$build/bin/x86_64-conda-linux-gnu-g++
export PKG_CONFIG_PATH=$build/lib/pkgconfig
export PATH=$build/bin:$PATH
version=$(pkg-config --modversion yonder)

fail() { printf '%s\n' "$*" >&2; exit 1; }

# expect TEXT COMMAND...: the command has to succeed, and to print the text.
expect() {
  local output
  output=$("${@:2}" | tee -a /dev/stderr)
  [[ $output == *"$1"* ]] || fail "$2 did not print \"$1\""
}

# run_squares PATH: runs a build of packaging/consumer/main.cc.
run_squares() {
  rm -f squares.npy
  expect "library $version, daemon $version"$'\nf32[3] {1, 4, 9}' "$1"
  expect "[1. 4. 9.]" "$runtime/bin/python" -c 'import numpy; print(numpy.load("squares.npy"))'
}

check_files() {
  [[ -z $(ls -A "$checkout") ]] || fail "$checkout is not hidden"
  if compgen -G "$build/lib/libtensorflow*"; then fail "yonder-client brought XLA with it"; fi
  "$runtime/bin/python" - "$runtime" "$checkout" <<'END'
import json, pathlib, sys
prefix, checkout = pathlib.Path(sys.argv[1]), sys.argv[2].encode()
records = prefix.glob("conda-meta/yonder*.json")
files = [prefix / name for record in records for name in json.loads(record.read_text())["files"]]
assert files, "no files are installed"
tainted = [file for file in files if checkout + b"/" in file.read_bytes()]
assert not tainted, f"these name the checkout: {tainted}"
END
  local units=("$runtime"/lib/systemd/{system,user}/yonderd.service) unit
  for unit in "${units[@]}"; do
    grep -F "ExecStart=\"$runtime/bin/yonderd\"" "$unit"
    if command -v systemd-analyze; then systemd-analyze verify "$unit"; fi
  done
}

check_versions() {
  expect "yonderd $version" "$runtime/bin/yonderd" --version
  expect "yonder $version" "$runtime/bin/yonder" --version
  expect "yonder $version" "$build/bin/yonder" --version
  expect "$version" "$runtime/bin/python" -c \
    'import importlib.metadata as m; print(m.version("yonder-jax"))'
}

check_demo() {
  local flags
  read -ra flags < <(pkg-config --cflags --libs yonder absl_random_random absl_str_format)
  "$CXX" -std=c++20 -I. examples/language_model/*.cc "${flags[@]}" -o language_model
  "$runtime/bin/python" examples/language_model/export.py .
  ./language_model . 300 docs/*.md | tee demo.txt
  awk '$1 == "step" { last = $4; if (!first) first = $4 } END { exit !(last < 0.75 * first) }' demo.txt ||
    fail "the loss did not fall"
}

check_jax() {
  JAX_PLATFORMS=yonder,cpu expect $'callback 4.0\nyonder [0. 2. 4.]' "$runtime/bin/python" -c '
import jax
def f(x):
    jax.debug.print("callback {}", x[2] ** 2)
    return (x ** 2).sum()
gradient = jax.jit(jax.grad(f))(jax.numpy.arange(3.0))
jax.effects_barrier()
print(gradient.device.platform, gradient)'
}

check_cmake() {
  cmake -S packaging/consumer -B cmake-out -G Ninja -DCMAKE_PREFIX_PATH="$build"
  cmake --build cmake-out
  run_squares cmake-out/squares
}

check_pkg-config() {
  local flags
  read -ra flags < <(pkg-config --cflags --libs yonder)
  "$CXX" -std=c++20 packaging/consumer/main.cc "${flags[@]}" -o squares
  run_squares ./squares
}

check_bazel() {
  sed -i "s|URL|file://$PWD/yonder.git|; s|COMMIT|$(git -C yonder.git rev-parse HEAD)|" \
    packaging/consumer/WORKSPACE
  # Without the override, Bazel would download rules for Java. --batch leaves no server behind.
  CONDA_PREFIX=$build JAVA_HOME=$build/lib/jvm env -C packaging/consumer \
    bazel --batch --output_base="$PWD/bazel-out" build --keep_going --jobs="$JOBS" \
    --override_repository=rules_java_builtin="$PWD/bazel/no_java" //:squares
  run_squares packaging/consumer/bazel-bin/squares
}

for check in "${checks[@]}"; do
  declare -F "check_$check" >/dev/null || fail "there is no check named \"$check\""
done

exec {output}< <(exec "$runtime/bin/yonderd" --listen "unix:$PWD/socket" --cache-dir cache 2>yonderd.log)
daemon=$!
trap 'kill "$daemon" && wait "$daemon"' EXIT
read -r -t 120 -u "$output" _ _ YONDER_SERVER || fail "the daemon did not start: $(cat yonderd.log)"
export YONDER_SERVER

failed=0
for check in "${checks[@]}"; do
  # In the background, because `set -e` does not apply within a condition.
  "check_$check" >>"$check.log" 2>&1 &
  if wait $!; then
    echo "ok      $check"
  else
    echo "FAILED  $check"
    sed 's/^/  /' "$check.log"
    failed=$((failed + 1))
  fi
done
echo "$((${#checks[@]} - failed)) passed, $failed failed"
((failed == 0))
