"""The table in docs/numpy.md. Run this module to write it there."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

import serrano_py as sr
from serrano_py.numpy_api.table import TABLE, name_of
from serrano_py.numpy_api.ufuncs import UFUNCS


def table():
    rows = defaultdict(list, ufuncs=[f"`{ufunc.__name__}`" for ufunc in UFUNCS])
    for original, ours in TABLE.items():
        name = f"`{name_of(original).removeprefix('np.')}`"
        rows[ours.__module__.rpartition(".")[2]].append(name)
    shared = {name for name in set(dir(np.ndarray)) & set(dir(sr.Symbol)) if name[0] != "_"}
    rows["members"] = [f"`{name}`" for name in shared - {"item", "sort"}]
    order = ["ufuncs", *sorted(rows.keys() - {"ufuncs", "members"}), "members"]
    lines = [f"| {family} | {', '.join(sorted(rows[family]))} |" for family in order]
    return "\n".join(["| Family | Names |", "| --- | --- |", *lines, ""])


if __name__ == "__main__":
    path = Path(__file__).parents[2] / "docs" / "numpy.md"
    page = re.sub(r"\| Family \|.*\n(\|.*\n)*", lambda _: table(), path.read_text(encoding="utf-8"))
    path.write_text(page, encoding="utf-8")
