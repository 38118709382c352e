# shellcheck shell=bash
# What the scripts share. Everything that they make lies under build/, or $BUILD_ROOT.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
builds=$(realpath -m "${BUILD_ROOT:-$root/build}")
venv=$builds/venv
library_packages=(gcc libc6-dev cmake ninja-build pkg-config libzmq3-dev libprotobuf-c-dev
  protobuf-c-compiler libsodium-dev libibverbs-dev librdmacm-dev ibverbs-providers)

say() { printf '\n== %s\n' "$*" >&2; }

# Installs those of the named Debian or Ubuntu packages that are missing. Where it can't, it lists
# them and goes on: they may be there in another form.
need_packages() {
  local package missing=() known=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
  if ! command -v apt-get >/dev/null; then
    echo "This needs what Debian calls: $*" >&2
    return
  fi
  for package; do
    grep -qx installed < <(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) ||
      missing+=("$package")
  done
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

# What the VM with Soft-RoCE needs.
need_vm_packages() {
  local packages
  mapfile -t packages <"$root/tests/vm/packages.txt"
  need_packages "${packages[@]}"
}

# Installs the named requirements files into $venv, unless they are unchanged since the last time.
need_python_packages() {
  local file stamp
  if [[ ! -x $venv/bin/pip ]]; then
    need_packages python3 python3-venv
    python3 -m venv "$venv" || return
  fi
  for file; do
    stamp=$venv/$(basename "$(dirname "$file")").installed
    cmp -s "$file" "$stamp" && continue
    say "Installing ${file#"$root"/} into $venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check -r "$file" >&2 || return
    cp "$file" "$stamp"
  done
}

# configure NAME [CMAKE_OPTION...]: sets up $builds/NAME.
configure() {
  need_packages "${library_packages[@]}"
  cmake -S "$root" -B "$builds/$1" -G Ninja --log-level=WARNING "${@:2}" >/dev/null
}

# The build that the fuzzers run from. It lists every C file, so clang-tidy reads it too.
configure_clang() {
  need_packages clang libclang-rt-dev libcmocka-dev
  configure clang -DCMAKE_C_COMPILER=clang -DPSLITE_BUILD_TESTS=ON -DPSLITE_WERROR=ON \
    -DPSLITE_FUZZ=ON -DPSLITE_SANITIZE=address,undefined
}

# compile NAME [TARGET...]. Shows a progress line on a terminal, and elsewhere only what went wrong.
compile() {
  if [[ -t 2 ]]; then
    ninja -C "$builds/$1" "${@:2}" >&2
  else
    ninja -C "$builds/$1" "${@:2}" | sed -E '/^(\[[0-9]+\/[0-9]+\] |ninja: (Entering|no work))/d' >&2
  fi
}
