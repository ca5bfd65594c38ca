# Sourced by the commands beside it. Makes .venv, and installs into it what is asked for and not yet there.
# PYTHON names the interpreter to make it with.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

# The versions that the project is developed with. The package itself accepts a range.
torch=torch==2.13.0
triton=triton==3.6.0
cute_dsl=("nvidia-cutlass-dsl[cu13]==4.8.0" quack-kernels==0.6.5)

# Runs the function NAME, unless it has succeeded since the requirements last changed.
once() {
  local stamp=$venv/.$1 state
  state=$(cd "$root" && { pwd; cat pyproject.toml requirements-dev.txt scripts/setup.sh; } | cksum)
  if [[ ! -f $stamp || $(<"$stamp") != "$state" ]]; then
    echo "Setting up $venv: ${1//_/ }" >&2
    "$1" >&2
    echo "$state" >"$stamp"
  fi
}

pip_install() {
  "$venv/bin/python" -m pip install --disable-pip-version-check "$@"
}

install_hal() {
  if ! "$venv/bin/python" -m pip --version &>/dev/null; then
    local python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
      echo "hal needs Python 3.11 or later: name one with PYTHON=python3.12"
      exit 1
    fi
    "$python" -m venv "$venv"
  fi
  pip_install "$torch" --editable "$root"
}

install_compilers() {
  [[ $(uname) == Linux ]] || return 0 # they have no wheels for anything else
  # A CUDA build of torch brings the Triton that it needs, and another version would conflict with it.
  if "$venv/bin/python" -c 'import sys, torch; sys.exit(torch.version.cuda is None)'; then
    pip_install "$torch" "${cute_dsl[@]}"
  else
    pip_install "$torch" "$triton" "${cute_dsl[@]}"
  fi
}

install_tools() {
  pip_install "$torch" --requirement "$root/requirements-dev.txt"
}

has_gpu() {
  [[ $(nvidia-smi --list-gpus 2>/dev/null) == GPU* ]]
}
