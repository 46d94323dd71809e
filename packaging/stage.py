"""Lays out each package's files as they will be installed, from what Bazel has built.

Writes FOLDER/trees/PACKAGE, and beside it the recipe that wraps those trees. Run by
`./dev package`, in the environment that the binaries were built in.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILT = ROOT / ".dev/bazel-bin"
ENVIRONMENT = Path(sys.prefix).resolve()

HEADER_FOLDERS = ["proto/include", "client/include", "client/formats/include"]


def read_version() -> str:
    header = ROOT / "proto/include/yonder/version.h"
    match = re.search(r'kVersion\[\] = "(\d+\.\d+\.\d+)"', header.read_text())
    if not match:
        sys.exit(f"{header} has no kVersion of the form 1.2.3")
    return match[1]


VERSION = read_version()
# The releases of a series share a binary interface.
SERIES = VERSION.rpartition(".")[0]


def write(target: Path, content: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(content)


def install_template(name: str, target: Path) -> None:
    text = (ROOT / "packaging/files" / name).read_text()
    write(target, text.replace("@VERSION@", VERSION).replace("@SERIES@", SERIES).encode())


def install_binary(built: str, target: Path, libraries: str, soname: str | None = None) -> None:
    """`libraries` is the way from the target's folder to the environment's lib."""
    # Assertions in the libraries' headers hold those headers' paths. The code has offsets into such
    # strings, so the replacement has the same length.
    prefix = bytes(ENVIRONMENT)
    write(target, (BUILT / built).read_bytes().replace(prefix, b"/env".ljust(len(prefix), b"/")))
    target.chmod(0o755)
    # Unlike RUNPATH, RPATH goes before LD_LIBRARY_PATH, which may lead to another protobuf.
    subprocess.run(
        ["patchelf", "--force-rpath", "--set-rpath", f"$ORIGIN/{libraries}", target], check=True
    )
    if soname:
        subprocess.run(["patchelf", "--set-soname", soname, target], check=True)


def stage_client(tree: Path) -> None:
    install_binary("client/cli/yonder", tree / "bin/yonder", "../lib")
    library, soname = f"libyonder.so.{VERSION}", f"libyonder.so.{SERIES}"
    install_binary("packaging/libyonder.so", tree / "lib" / library, ".", soname)
    (tree / "lib" / soname).symlink_to(library)
    (tree / "lib/libyonder.so").symlink_to(library)

    for folder in HEADER_FOLDERS:
        shutil.copytree(ROOT / folder, tree / "include", dirs_exist_ok=True)
    for proto in (ROOT / "proto/yonder/v1").glob("*.proto"):
        for file in (proto, BUILT / proto.relative_to(ROOT).with_suffix(".pb.h")):
            write(tree / "include/yonder/v1" / file.name, file.read_bytes())

    install_template("yonder.pc", tree / "lib/pkgconfig/yonder.pc")
    for name in ("yonder-config.cmake", "yonder-config-version.cmake"):
        install_template(name, tree / "lib/cmake/yonder" / name)


def stage_daemon(tree: Path) -> None:
    install_binary("server/yonderd", tree / "bin/yonderd", "../lib")
    for scope in ("system", "user"):
        install_template(f"{scope}.service", tree / "lib/systemd" / scope / "yonderd.service")


def stage_jax(tree: Path) -> None:
    site = tree / Path(sysconfig.get_path("purelib")).relative_to(sys.prefix)
    with tempfile.TemporaryDirectory() as folder:
        source = shutil.copytree(ROOT / "client/python", Path(folder, "source"))
        project = source / "pyproject.toml"
        project.write_text(
            re.sub(r"(?m)^version = .*", f'version = "{VERSION}"', project.read_text())
        )
        plugin = "libyonder_pjrt.so"
        install_binary(f"client/pjrt/{plugin}", source / "yonder_jax" / plugin, "../../..")
        offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
        pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, "wheel", *offline, "--wheel-dir", folder, source], check=True)
        (wheel,) = Path(folder).glob("*.whl")
        shutil.unpack_archive(wheel, site, "zip")


def recipe_variables() -> dict[str, list[str]]:
    """The version of each package in the environment, under its name with underscores."""
    records = [json.loads(file.read_text()) for file in ENVIRONMENT.glob("conda-meta/*.json")]
    variables = {re.sub(r"\W", "_", record["name"]): [record["version"]] for record in records}
    xla_build = [record["build"] for record in records if record["name"] == "libtensorflow_cc"]
    return variables | {"release": [VERSION], "xla_build": xla_build}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="an empty folder")
    folder = parser.parse_args().folder

    trees = folder / "trees"
    stage_client(trees / "yonder-client")
    stage_daemon(trees / "yonder")
    stage_jax(trees / "yonder-jax")
    shutil.copy(ROOT / "LICENSE", trees)
    shutil.copy(ROOT / "packaging/recipe.yaml", folder)
    (folder / "variants.yaml").write_text(json.dumps(recipe_variables()))


if __name__ == "__main__":
    main()
