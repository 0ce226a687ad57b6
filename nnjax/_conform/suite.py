"""Finds the files that hold test cases, and judges every case in them."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from nnjax._conform import json_cases, spec
from nnjax._conform.case import Case, CaseError
from nnjax._conform.judge import Verdict, judge

_SUFFIXES = ".mod.py", ".json", ".json.gz"


def find(paths: Iterable[Path]) -> list[Path]:
    """Returns `paths`, with each folder replaced by the specs and JSON files anywhere under it.

    A folder that has none stays in the list, so that `read` reports it.
    """
    files: list[Path] = []
    for path in paths:
        inside = (
            p for p in path.rglob("*") if p.name.lower().endswith(_SUFFIXES) and not p.is_dir()
        )
        files += (sorted(inside) if path.is_dir() else []) or [path]
    return list(dict.fromkeys(files))


def read(path: Path) -> list[Case]:
    try:
        if path.is_dir():
            raise CaseError(f"the folder holds no file that ends in {' or '.join(_SUFFIXES)}")
        cases = spec.read(path) if path.suffix.lower() == ".py" else json_cases.read(path)
    except OSError as error:
        raise CaseError(error.strerror or str(error)) from None
    if not cases:
        raise CaseError("it holds no cases")
    return cases


def judge_file(path: Path, filters: Iterable[str] = ()) -> Iterator[tuple[str, Verdict]]:
    """Yields a name and a verdict for each case, or only for those that `filters` match."""
    try:
        cases = read(path)
    except CaseError as error:
        yield str(path), Verdict("failed", f"cannot be read: {error}")
        return
    for case in cases:
        if any(text in case.name for text in filters or [""]):
            try:
                verdict = judge(case)
            except Exception as error:  # whatever one case does, the rest still run
                verdict = Verdict("failed", f"{type(error).__name__}: {error}")
            yield f"{path}: {case.name}", verdict
