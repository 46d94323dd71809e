# shellcheck shell=bash
# Builds what the soak needs, and runs it.
: "${root:?}"
install_targets //server:yonderd //client/cli:yonder
bazel build //tests/soak:soak_client
PYTHONPATH=$root/tests exec python "$root/tests/soak/run.py" "$@"
