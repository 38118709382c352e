"""Reads the ratings of MovieLens, or generates ratings that resemble them."""

import csv
import math
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

COLUMNS = "userid", "movieid", "rating"


class Ratings(NamedTuple):
    users: torch.Tensor
    movies: torch.Tensor
    stars: torch.Tensor

    def at(self, places: torch.Tensor) -> "Ratings":
        return Ratings(*(column[places] for column in self))


def numbered_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        first = next((line for line in file if line.strip()), "")
        if "\0" in first:
            raise ValueError(f"{path} is not text in UTF-8. Unpack it, or save it as UTF-8")
        file.seek(0)
        separator = next((each for each in "\t;" if each in first), ",")
        reader = csv.reader((line.replace("::", separator) for line in file), delimiter=separator)
        try:
            yield from ((reader.line_num, row) for row in reader if "".join(row).strip())
        except csv.Error as error:
            raise ValueError(f"{path}, line {reader.line_num}: {error}") from None


def read(path: Path) -> Ratings:
    """Reads ratings.csv, ratings.dat or u.data. A header may give the columns another order."""
    users, movies, stars = array("q"), array("q"), array("f")
    user, movie, rating = 0, 1, 2
    width = 0
    for number, row in numbered_rows(path):
        if not width:
            width = len(row)
            names = [name.strip().lower().replace("_", "").replace(" ", "") for name in row]
            names = ["movieid" if name == "itemid" else name for name in names]
            if set(COLUMNS) <= set(names):
                user, movie, rating = map(names.index, COLUMNS)
                continue
        try:
            users.append(int(row[user].removesuffix(".0")))
            movies.append(int(row[movie].removesuffix(".0")))
            stars.append(float(row[rating].replace(",", ".")))
            if not math.isfinite(stars[-1]):
                raise ValueError
        except (ValueError, IndexError, OverflowError):
            raise ValueError(
                f"{path}, line {number}: expected a user's number, a movie's number and a rating, "
                f"but found {row}. A header must name the columns userId, movieId and rating"
            ) from None
        if len(row) != width:
            raise ValueError(f"{path}, line {number}: {len(row)} columns, but {width} above")
    if len(stars) < 10:
        raise ValueError(f"{path} has {len(stars)} ratings, but training needs at least 10")
    return Ratings(*(torch.from_numpy(np.array(column)) for column in (users, movies, stars)))


def generate(count: int = 60_000, users: int = 600, movies: int = 400) -> Ratings:
    """Each user and each movie has a hidden bias and three hidden tastes."""
    random = np.random.default_rng(0)
    who, what = random.integers(users, size=count), random.integers(movies, size=count)
    user = random.normal(size=(users, 4))[who]
    movie = random.normal(size=(movies, 4))[what]
    stars = 3.2 + 0.4 * (user[:, 0] + movie[:, 0] + (user[:, 1:] * movie[:, 1:]).sum(1))
    stars = np.clip(np.round(2 * random.normal(stars, 0.3)) / 2, 0.5, 5).astype(np.float32)
    return Ratings(*map(torch.from_numpy, (who, what, stars)))
