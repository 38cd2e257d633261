"""The installed libraries, against each other and against the script."""

from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from nbdist.diagnose.causes import CAUSES, recognise
from nbdist.diagnose.causes.removals import SUCCESSORS
from nbdist.diagnose.doctor.readings import Readings
from nbdist.machine.imports import ImportProblem
from nbdist.machine.packages import MAIN, Need, Package
from nbdist.machine.script import TorchUse
from nbdist.protocol.verdict import Location, Verdict

MOST_IMPORT_PROBLEMS = 8


def requirements(readings: Readings) -> Iterator[Verdict]:
    packages = readings.packages
    unmet = [
        (name, need)
        for name, package in packages.items()
        for need in package.needs
        if not _is_met(need, packages.get(need.name))
    ]
    if not unmet:
        return
    evidence = list(dict.fromkeys(_describe_need(name, need, packages) for name, need in unmet))
    wanted = " ".join(dict.fromkeys(f"'{need.name}{need.versions}'" for _, need in unmet))
    yield Verdict(
        outcome="suspect",
        cause="version-mismatch",
        summary=f"The installed libraries are not compatible: {evidence[0]}.",
        evidence=evidence,
        fixes=[f"Run `{readings.spec.python} -m pip install {wanted}`."],
    )


def torch_import(readings: Readings) -> Iterator[Verdict]:
    if error := readings.torch.error:
        known = recognise(error)
        verdict = Verdict(
            outcome="failed",
            cause="version-mismatch",
            confidence="likely",
            summary=f"torch {readings.hardware.torch.version} cannot be imported.",
            evidence=[f"In a fresh {readings.spec.python}, {error}"],
            fixes=["Reinstall torch in that environment."],
        )
        if known:
            verdict = replace(
                verdict, cause=known.cause, confidence=known.confidence, fixes=list(known.fixes)
            )
        yield verdict


def import_problems(readings: Readings) -> Iterator[Verdict]:
    for problem in _first_of_each(readings, certain=True):
        where = f"{Path(problem.file).name}:{problem.line}"
        summary = f"{where} does not compile: {problem.error}."
        fix = f"Fix {where}."
        if problem.module:
            summary = f"{where} imports {problem.module}, which {readings.spec.python} cannot find."
            fix = (
                f"Install {problem.module}'s package with `{readings.spec.python} -m pip install`. "
                "If the module is your own, correct its name or add its folder to PYTHONPATH."
            )
        yield Verdict(
            outcome="failed",
            cause="user-error",
            location=Location(problem.file, problem.line),
            summary=summary,
            evidence=[f"{problem.file}:{problem.line} would raise {problem.error}"],
            fixes=[fix],
        )


def describe_imports(readings: Readings) -> Iterator[str]:
    """For a launch that is ready. An import that is missing may be an optional one."""
    if readings.import_problems == []:
        yield "The script and its own modules compile, and the modules that they import exist"
    for problem in _first_of_each(readings, certain=False):
        yield f"If it is reached, {Path(problem.file).name}:{problem.line} raises {problem.error}"


def _first_of_each(readings: Readings, *, certain: bool) -> list[ImportProblem]:
    distinct: dict[str, ImportProblem] = {}
    for problem in readings.import_problems or ():
        if problem.certain == certain:
            distinct.setdefault(problem.module or problem.file, problem)
    return list(distinct.values())[:MOST_IMPORT_PROBLEMS]


def missing_names(readings: Readings) -> Iterator[Verdict]:
    missing, version = readings.torch.missing, readings.hardware.torch.version
    uses: dict[str, list[TorchUse]] = {}
    for use in readings.source.uses:
        if use.name in missing:
            uses.setdefault(missing[use.name].name, []).append(use)
    for name, (first, *others) in uses.items():
        successor = SUCCESSORS.get(name) or missing[first.name].similar
        fixes = list(CAUSES["version-mismatch"].fixes)
        if successor:
            fixes = [f"Use {successor} instead."]
        yield Verdict(
            outcome="failed",
            cause="version-mismatch",
            confidence="proven" if any(use.certain for use in uses[name]) else "likely",
            location=Location(first.file, first.line),
            summary=f"{Path(first.file).name} uses {name}, which torch {version} does not have.",
            evidence=[f"{use.file}:{use.line} uses {use.name}" for use in [first, *others[:4]]],
            fixes=fixes,
        )


def describe_versions(packages: dict[str, Package]) -> str:
    return ", ".join(f"{name} {packages[name].version}" for name in MAIN if name in packages)


def _is_met(need: Need, installed: Package | None) -> bool:
    if installed is None:
        return need.optional or need.name not in MAIN
    try:
        version = Version(installed.version)
    except InvalidVersion:
        return True
    # Nightly and NGC builds call themselves 2.6.0a0, and stand in for 2.6.0.
    candidates = (version, Version(version.base_version))
    return any(SpecifierSet(need.versions).contains(each, prereleases=True) for each in candidates)


def _describe_need(name: str, need: Need, packages: dict[str, Package]) -> str:
    if need.name in packages:
        found = packages[need.name].version
    else:
        found = "none"
    return (
        f"{name} {packages[name].version} needs {need.name}{need.versions}, "
        f"and {found} is installed"
    )
