# shellcheck shell=bash
# What the scripts share. Everything that they make lies under build/, or $BUILD_ROOT.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
builds=$(realpath -m "${BUILD_ROOT:-$root/build}")
venv=$builds/venv
library_packages=(gcc g++ libc6-dev cmake ninja-build pkg-config libzmq3-dev libprotobuf-c-dev
  protobuf-c-compiler libsodium-dev libjansson-dev libxxhash-dev libhwloc-dev
  libibverbs-dev librdmacm-dev ibverbs-providers libfabric-dev)
clang_packages=(clang libclang-rt-dev libcmocka-dev)

say() { printf '\n== %s\n' "$*" >&2; }

# alone NAME COMMAND...: waits until no other script holds the lock NAME, and runs the command.
alone() {
  mkdir -p "$builds/locks"
  { flock 9 && "${@:2}" 9>&-; } 9>"$builds/locks/$1"
}

missing_packages() {
  local package
  for package; do
    grep -qx installed < <(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) ||
      echo "$package"
  done
}

# Installs those of the named Debian or Ubuntu packages that are missing. Where it can't, it lists
# them and goes on: they may be there in another form.
need_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "This needs what Debian calls: $*" >&2
    return
  fi
  [[ -z $(missing_packages "$@") ]] || alone apt install_packages "$@"
}

install_packages() {
  local package missing known=()
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
  mapfile -t missing < <(missing_packages "$@")
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "Ask an administrator to run: apt-get install ${missing[*]}" >&2
      return
    fi
    apt=(sudo "${apt[@]}")
  fi
  say "Installing ${missing[*]}"
  "${apt[@]}" update >&2 || echo "Going on with the package lists at hand." >&2
  for package in "${missing[@]}"; do
    if apt-cache show "$package" &>/dev/null; then
      known+=("$package")
    else
      echo "This release has no package $package; going on without it." >&2
    fi
  done
  "${apt[@]}" install -y --no-install-recommends "${known[@]}" >/dev/null ||
    echo "Could not install: ${known[*]}" >&2
}

# The same, for the packages that the named files list.
need_listed_packages() {
  local packages
  mapfile -t packages < <(sed 's/#.*//' /dev/null "$@" | xargs -r -n 1 | sort -u)
  need_packages "${packages[@]}"
}

# What the VM with Soft-RoCE needs.
need_vm_packages() { need_listed_packages "$root/tests/vm/packages.txt"; }

# Lists the files under tests/ that have the given name.
test_files() { find "$root/tests" -type f -name "$1" | sort; }

make_venv() {
  python3 -c 'import ensurepip' 2>/dev/null || need_packages python3 python3-venv
  python3 -m venv "$1"
}

# Installs the named requirements files into $venv, unless they are unchanged since the last time.
need_python_packages() { alone pip install_python_packages "$@"; }

install_python_packages() {
  local file stamp
  [[ -x $venv/bin/pip ]] || make_venv "$venv" || return
  for file; do
    stamp=${file#"$root"/}
    stamp=$venv/${stamp//\//-}.installed
    cmp -s "$file" "$stamp" && continue
    say "Installing ${file#"$root"/} into $venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check --no-compile -r "$file" >&2 ||
      return
    cp "$file" "$stamp"
  done
}

# Everything that the linters and the tests import.
need_test_python_packages() {
  local files
  mapfile -t files < <(test_files requirements.txt)
  need_python_packages "$root/scripts/requirements.txt" "$root/bench/requirements.txt" "${files[@]}" &&
    { [[ ! -e $root/tests/python/environment.yml ]] || need_torch; }
}

has_conda() { command -v micromamba >/dev/null || command -v conda >/dev/null; }

# make_conda_environment FILE FOLDER
make_conda_environment() {
  if command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$2" --file "$1" >&2
  else
    conda env create --quiet --prefix "$2" --file "$1" >&2
  fi
}

# Installs conda-forge's UCX into $builds/ucx. Fails without micromamba or conda.
need_ucx() { alone ucx install_from_conda "$root/bench/environment.yml" "$builds/ucx" UCX; }

# The same for ROCm's runtime, into $builds/rocm.
need_rocm() { alone rocm install_from_conda "$root/tests/gpu/hip/environment.yml" "$builds/rocm" ROCm; }

# The same for libfabric 2, into $builds/libfabric.
need_libfabric() {
  alone libfabric install_from_conda "$root/tests/van/fabric/environment.yml" "$builds/libfabric" libfabric
}

# install_from_conda FILE FOLDER NAME
install_from_conda() {
  cmp -s "$1" "$2/installed.yml" && return
  has_conda || return
  say "Installing $3 into $2"
  rm -rf "$2"
  make_conda_environment "$1" "$2" && cp "$1" "$2/installed.yml"
}

# Exports PSLITE_TEST_TORCH_PYTHON, a Python that has PyTorch, unless that is set already.
need_torch() {
  [[ -z ${PSLITE_TEST_TORCH_PYTHON:-} ]] || return 0
  alone torch install_torch "$root/tests/python/environment.yml" "$builds/torch" &&
    export PSLITE_TEST_TORCH_PYTHON=$builds/torch/bin/python
}

# conda-forge has a build for the CPU alone; PyPI's brings gigabytes of CUDA libraries.
install_torch() {
  cmp -s "$1" "$2/installed.yml" && return
  say "Installing PyTorch into $2"
  rm -rf "$2"
  if has_conda; then
    make_conda_environment "$1" "$2"
  else
    make_venv "$2" && "$2/bin/pip" install --quiet torch numpy scikit-learn >&2
  fi && cp "$1" "$2/installed.yml"
}

# configure NAME [CMAKE_OPTION...]: sets up $builds/NAME.
configure() {
  need_packages "${library_packages[@]}"
  cmake -S "$root" -B "$builds/$1" -G Ninja --log-level=WARNING "${@:2}" >/dev/null
}

# The build that the fuzzers run from. clang-tidy takes its flags from there too.
configure_clang() {
  need_packages "${clang_packages[@]}"
  configure clang -DCMAKE_C_COMPILER=clang -DCMAKE_CXX_COMPILER=clang++ -DPSLITE_BUILD_TESTS=ON \
    -DPSLITE_WERROR=ON -DPSLITE_FUZZ=ON -DPSLITE_SANITIZE=address,undefined \
    '-DCMAKE_C_FLAGS_RELWITHDEBINFO=-O1 -gline-tables-only -DNDEBUG' --no-warn-unused-cli
}

# compile NAME [TARGET...]. Shows a progress line on a terminal, and elsewhere only what went wrong.
compile() {
  if [[ -t 2 ]]; then
    ninja -C "$builds/$1" "${@:2}" >&2
  else
    ninja -C "$builds/$1" "${@:2}" | sed -E '/^(\[[0-9]+\/[0-9]+\] |ninja: (Entering|no work))/d' >&2
  fi
}
