# Sourced by the commands beside it. Makes .venv, and installs into it what is asked for and not yet there.
# PYTHON names the interpreter to make it with. TORCH names another version of torch, which gets a .venv-VERSION.
# TORCH_NPU names the simulator's torch-npu, if its version is not torch's.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv${TORCH:+-$TORCH}
npu_venv=$venv-npu
simulator=$root/tests/npu/simulator

# The versions that the project is developed with. The package itself accepts a range.
torch=torch==${TORCH:-2.13.0}
triton=triton==3.6.0
newest_triton="triton<3.10" # the newest that pyproject.toml admits
cute_dsl=("nvidia-cutlass-dsl[cu13]==4.8.0" quack-kernels==0.6.5)
torch_npu=torch-npu==${TORCH_NPU:-${TORCH:-2.13.0}}

# once NAME [VENV [FILES]]: runs that function, unless it has succeeded since the requirements or FILES last changed.
once() {
  local where=${2:-$venv} state
  local stamp=$where/.$1
  state=$(cd "$root" && { pwd; cat pyproject.toml requirements-dev.txt scripts/setup.sh "${@:3}"; } | cksum)
  if [[ ! -f $stamp || $(<"$stamp") != "$state" ]]; then
    echo "Setting up $where: ${1//_/ }" >&2
    "$1" >&2
    echo "$state" >"$stamp"
  fi
}

pip_install() {
  "$venv/bin/python" -m pip install --disable-pip-version-check "$@"
}

packages_of() {
  "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
}

make_venv() {
  local python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "hal needs Python 3.11 or later: name one with PYTHON=python3.12"
    exit 1
  fi
  "$python" -m venv "$1"
}

# Earlier versions of this script left a file that changed the garbage collector for everything in the environment.
remove_collector_settings() {
  local file
  file=$(packages_of "$1")/collector.pth
  if grep -qsF "gc.set_threshold(50_000); atexit.register(gc.freeze)" "$file"; then
    rm "$file"
  fi
}

install_hal() {
  "$venv/bin/python" -m pip --version &>/dev/null || make_venv "$venv"
  remove_collector_settings "$venv"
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

# Installs into a folder of its own, which a test run puts first on its PYTHONPATH.
install_newest_triton() {
  pip_install --upgrade --no-deps --target "$venv/newest-triton" "$newest_triton"
}

install_tools() {
  pip_install "$torch" --requirement "$root/requirements-dev.txt"
}

# torch-npu breaks `import torch` where there is no CANN, so it gets an environment of its own. That one sees the
# packages of .venv too, which spares a second copy of torch.
install_simulator() {
  if ! can_simulate_npu; then
    echo "The simulated NPU needs Linux, gcc, g++, and in $venv a CPU build of torch, as torch-npu does."
    exit 1
  fi
  "$venv/bin/python" -m venv --without-pip "$npu_venv"
  echo "import site; site.addsitedir('$(packages_of "$venv")')" >"$(packages_of "$npu_venv")/shared.pth"
  # torch-npu 2.10 asks for torch's CPU build by name, which PyPI lacks. So its other requirements are named here.
  "$npu_venv/bin/python" -m pip install --disable-pip-version-check --no-deps "$torch_npu" pyyaml
  "$npu_venv/bin/python" "$simulator/ascend_simulator/build.py" "$npu_venv/cann"
}

# torch-npu 2.13 refuses a GPU build of torch, but 2.10 loads beside one.
can_simulate_npu() {
  [[ $(uname) == Linux ]] && command -v gcc >/dev/null && command -v g++ >/dev/null &&
    "$venv/bin/python" -c 'import sys, torch; sys.exit(bool(torch.version.cuda or torch.version.hip) and torch.__version__ >= (2, 11))'
}

has_torch_npu() {
  "${PYTHON:-python3}" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch_npu"))'
}

# An engine's torch and torch-npu must match its CANN. So this environment sees their packages, and changes none of them.
install_beside_torch_npu() {
  "$venv/bin/python" -m pip --version &>/dev/null || make_venv "$venv"
  "${PYTHON:-python3}" -c '
import sys
for folder in sys.path:
    if folder.endswith("-packages"):
        print(f"import site; site.addsitedir({folder!r})")' >"$(packages_of "$venv")/shared.pth"
  # Naming the installed torch makes pip fail if it is too old, where it would otherwise install another.
  local installed
  installed=$("$venv/bin/python" -c 'import importlib.metadata as m; print(m.version("torch"))')
  pip_install "torch==$installed" --editable "$root"
}

has_gpu() {
  [[ $(nvidia-smi --list-gpus 2>/dev/null) == GPU* ]]
}
