# shellcheck shell=bash
# Installs the packages in dist/ into new environments, and runs packaging/check.sh on them where
# this checkout cannot be seen. The arguments name the checks to run, by default all.
: "${root:?}"
[[ -f $root/dist/linux-64/repodata.json ]] || die "there are no packages in dist. Run './dev package' first."
unshare --map-root-user --mount true || die "hiding the checkout needs user namespaces, and 'unshare' could not make one."
tool=$(installer)

# Under /tmp whatever $TMPDIR is, because the path of a socket has to be short.
scratch=$(mktemp -d /tmp/yonder-check.XXXXXX)
trap 'chmod -R u+w "$scratch"/bazel* 2>/dev/null; rm -rf "$scratch"' EXIT

channels=(--override-channels --channel "file://$root/dist" --channel conda-forge)
say "Installing yonder and yonder-jax, and nothing else"
quietly "$tool" create --yes --prefix "$scratch/runtime" "${channels[@]}" yonder yonder-jax
say "Installing yonder-client and build tools"
mapfile -t tools < <(sed -n 's/^  - //p' "$root/packaging/consumer/environment.yml")
quietly "$tool" create --yes --prefix "$scratch/build" "${channels[@]}" yonder-client "${tools[@]}"

# What a user would have of their own: programs, a text to train on, and the repository's URL.
(cd "$root" && cp -r --parents packaging/{check.sh,consumer} examples/language_model bazel/no_java docs "$scratch")
git clone --quiet --bare --no-hardlinks "$root" "$scratch/yonder.git"

cd "$scratch" || exit
# shellcheck disable=SC2016  # The inner shell expands these.
unshare --map-root-user --mount bash -c 'mount -t tmpfs hidden "$1" && exec "${@:2}"' - "$root" \
  env -i HOME="$scratch" USER=root PATH=/usr/bin:/bin JOBS="${JOBS:-auto}" \
  bash packaging/check.sh "$root" "$@"
