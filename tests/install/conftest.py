import re

import pytest

from install import abi
from install.user import User


@pytest.fixture(scope="session")
def prefix(build, tmp_path_factory):
    """The build under test, installed and then moved."""
    folder = tmp_path_factory.mktemp("prefix")
    abi.output("cmake", "--install", build, "--prefix", folder / "first-place")
    return (folder / "first-place").rename(folder / "moved")


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)


@pytest.fixture
def linker(user, build):
    """A user whose compiler can link the build under test, sanitizers and all."""
    cache = dict(re.findall(r"^(\w+):\w+=(.*)$", (build / "CMakeCache.txt").read_text(), re.M))
    sanitizers = [f"-fsanitize={cache['PSLITE_SANITIZE']}"] if cache["PSLITE_SANITIZE"] else []
    user.use_compiler(cache["CMAKE_C_COMPILER"], *sanitizers)
    return user
