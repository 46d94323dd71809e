# shellcheck shell=bash
# Trains the example language model on the files named, or on the docs, through a private daemon.
: "${root:?}"

texts=("$@")
if ((${#texts[@]} == 0)); then texts=("$root/README.md" "$root"/docs/*.md); fi
for text in "${texts[@]}"; do
  [[ -r $text && ! -d $text ]] || die "$text is not a file that can be read. Name a text file, or none."
done

say "Building the daemon and the example (minutes, the first time)"
install_targets //server:yonderd //examples/language_model:language_model

# Under /tmp whatever $TMPDIR is, because the path of a socket has to be short.
scratch=$(mktemp -d /tmp/yonder-demo.XXXXXX)
daemon=
clean_up() {
  if [[ $daemon ]] && kill "$daemon" 2>/dev/null; then wait "$daemon" || true; fi
  rm -rf "$scratch"
}
trap clean_up EXIT

say "Exporting the model's programs from JAX"
python "$root/examples/language_model/export.py" "$scratch"

say "Starting a daemon"
mkfifo "$scratch/output"
yonderd --listen "unix:$scratch/socket" --no-cache --drain 0 >"$scratch/output" 2>"$scratch/log" &
daemon=$!
read -r -t 120 _ _ address <"$scratch/output" || die "the daemon did not start: $(cat "$scratch/log")"

# Settings meant for another daemon do not apply to this one.
unset "${!YONDER_@}"
YONDER_SERVER=$address language_model "$scratch" 1500 "${texts[@]}"
