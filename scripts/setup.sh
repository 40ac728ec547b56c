# Sourced by scripts/example, test and benchmark: makes .venv in the checkout and installs into it.
# PYTHON chooses the Python that it is made from.

cd "$(dirname "$0")/.."

set_up() {
    extras=$1
    [ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
    PATH=$PWD/.venv/bin:$PATH
    stamp=.venv/installed-$extras
    state=$(cat pyproject.toml cpulaunch/native/*.[ch] | cksum)
    if [ "$state" != "$(cat "$stamp" 2>/dev/null)" ]; then
        echo "Installing cpulaunch[$extras] and torch into .venv" >&2
        # The release that the tests and figures use, unless .venv already has a torch.
        python -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' ||
            pip install --quiet "torch==2.13.0; python_version >= '3.10'" "torch; python_version < '3.10'"
        pip install --quiet --editable ".[$extras]"
        echo "$state" >"$stamp"
    fi
}
