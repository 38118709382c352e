"""Someone who builds programs in a folder of their own, outside the checkout."""

import os
import shutil
import subprocess

from install import manual
from install.abi import ROOT

FIRST_PRINTS = [f"worker {rank} pulled 3 6 9 12" for rank in range(3)]


class User:
    def __init__(self, folder):
        self.folder = folder
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("DMLC_", "PSLITE_", "LD_LIBRARY_PATH"))
            and not name.endswith("_COMPILER_LAUNCHER")
        }
        self.environment["CMAKE_GENERATOR"] = "Ninja"
        shutil.copy(ROOT / "examples/first.c", folder)

    def attempt(self, *command, **variables):
        return subprocess.run(
            [str(word) for word in command],
            cwd=self.folder,
            env={**self.environment, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=1200,
        )

    def run(self, *command, **variables):
        done = self.attempt(*command, **variables)
        assert done.returncode == 0, done.stdout
        return done.stdout

    def use_compiler(self, compiler, *flags):
        """Makes this what `cc` means."""
        wrapper = self.folder / "compiler/cc"
        wrapper.parent.mkdir(exist_ok=True)
        wrapper.write_text(f'#!/bin/sh\nexec {compiler} {" ".join(flags)} "$@"\n')
        wrapper.chmod(0o755)
        self.environment["CC"] = str(wrapper)
        self.environment["PATH"] = f"{wrapper.parent}:{self.environment['PATH']}"

    def use_prefix(self, prefix):
        self.environment["PATH"] = f"{prefix}/bin:{self.environment['PATH']}"
        self.environment["PKG_CONFIG_PATH"] = str(next(prefix.glob("**/pslite.pc")).parent)
        self.environment["CMAKE_PREFIX_PATH"] = str(prefix)

    def build(self, source, *options):
        """Builds a CMake project in the user's folder, and returns what configuring it printed."""
        printed = self.run("cmake", "-S", source, "-B", ".", *options)
        self.run("cmake", "--build", ".")
        return printed

    def follow(self, heading, *cmake_options):
        """Follows a recipe of docs/install.md, which leaves ./first."""
        [(language, text)] = manual.blocks("install.md", heading)
        if language == "sh":
            return self.run("sh", "-ec", text)
        (self.folder / "CMakeLists.txt").write_text(text)
        return self.build(".", *cmake_options)

    def check_first(self, *program, pslite="pslite", **settings):
        program = program or ["./first"]
        printed = self.run(pslite, "run", "-s", 2, "-w", 3, "--", *program, **settings)
        assert all(line in printed for line in FIRST_PRINTS), printed

    def needs_shared_library(self):
        return "libpslite.so.0" in self.run("objdump", "--private-headers", "first")
