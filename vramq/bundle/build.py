"""Builds the archive, which is a zip file that Python runs. Its argument is the output folder."""

import asyncio
import json
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipapp
import zipfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import rattler
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from vramq.stack import redis_server

_HERE = Path(__file__).resolve().parent
_ROOT = _HERE.parents[1]
_LIMIT_MIB = 40
_PYTHONS = ["3.10", "3.11", "3.12", "3.13", "3.14"]
# Rocky 8 has glibc 2.28.
_GLIBC_MINOR = 28
# Later versions are not under the BSD licence, and each of them can take over this one's data.
_REDIS = "7.2.*"
# This only fetches Redis, and would take 25 MiB.
_LEFT_OUT = {"py-rattler"}
# tests/conftest.py needs these. Later versions of Hypothesis take over 1 MiB for each Python.
_FOR_TESTS = ["pytest>=8.4", "pytest-timeout", "pytest-xdist", "aiosmtpd", "hypothesis<6.151"]


def build(output: Path) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        content = Path(scratch, "content")
        _pip("wheel", "--no-deps", "--wheel-dir", content / "wheels", _ROOT)
        [own] = (content / "wheels").iterdir()
        packages = _add_wheels(content / "wheels", own)
        _add_redis(content, Path(scratch, "redis"))
        caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(_ROOT / "tests", content / "source" / "tests", ignore=caches)
        shutil.copy(_ROOT / "pyproject.toml", content / "source")
        for notice in (_ROOT / "LICENSE", _HERE / "NOTICE"):
            shutil.copy(notice, content / "licences")
        shutil.copy(_HERE / "install.py", content / "__main__.py")
        host = {"machine": platform.machine(), "glibc": [2, _GLIBC_MINOR], "pythons": _PYTHONS}
        (content / "manifest.json").write_text(json.dumps(host | packages, indent=2))

        version = parse_wheel_filename(own.name)[1]
        archive = Path(scratch, f"vramq-{version}-linux-{platform.machine()}.pyz")
        zipapp.create_archive(content, archive, compressed=True)
        if (size := _mib(archive)) >= _LIMIT_MIB:
            sys.exit(
                f"The bundle takes {size:.1f} MiB, and must stay under {_LIMIT_MIB}. "
                f"Leave out a package or a Python in {__file__}."
            )
        output.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(archive, output))


def _add_wheels(folder: Path, own: Path) -> dict[str, list[str]]:
    """Downloads the wheels, and returns the packages that vramq needs and those that tests need."""
    for_vramq = [Requirement("pip"), *_requirements(own, [])]
    for_tests = [*map(Requirement, _FOR_TESTS)]
    # pip judges markers by the Python that runs it, so we name what it has passed over, and repeat.
    asked = for_vramq + for_tests
    while True:
        _download(folder, _PYTHONS[0], *asked)
        wheels = {_name(wheel): wheel for wheel in folder.iterdir() if wheel != own}
        asked = _with_dependencies(for_vramq + for_tests, wheels)
        if all(_is_met(each, wheels) for each in asked):
            break
        for wheel in wheels.values():
            wheel.unlink()
    # All Pythons get the same versions, so they share each wheel that is not built for only one.
    abi = f"-cp{_PYTHONS[0].replace('.', '')}" * 2
    compiled = [_pin(wheel) for wheel in wheels.values() if abi in wheel.name]
    for python in _PYTHONS[1:]:
        _download(folder, python, "--no-deps", *compiled)

    def pins(roots: list[Requirement]) -> list[str]:
        needed = _with_dependencies(roots, wheels)
        return sorted({_pin(wheels[canonicalize_name(each.name)]) for each in needed})

    return {"packages": [_pin(own), *pins(for_vramq)], "test_packages": pins(for_tests)}


def _with_dependencies(roots: list[Requirement], wheels: dict[str, Path]) -> list[Requirement]:
    found = list(roots)
    for requirement in found:
        if wheel := wheels.get(canonicalize_name(requirement.name)):
            found += [
                each for each in _requirements(wheel, requirement.extras) if each not in found
            ]
    return found


def _requirements(wheel: Path, extras: Iterable[str]) -> list[Requirement]:
    """Returns what the wheel needs under any of the Pythons, without the markers."""
    cases = [
        {"python_version": python, "python_full_version": f"{python}.0", "extra": extra}
        for python in _PYTHONS
        for extra in ("", *extras)
    ]
    with zipfile.ZipFile(wheel) as files:
        [about] = (each for each in zipfile.Path(files).iterdir() if each.suffix == ".dist-info")
        declared = metadata.PathDistribution(about).requires or []
    found = []
    for requirement in map(Requirement, declared):
        marker, requirement.marker = requirement.marker, None
        if requirement.name not in _LEFT_OUT and (not marker or any(map(marker.evaluate, cases))):
            found.append(requirement)
    return found


def _is_met(requirement: Requirement, wheels: dict[str, Path]) -> bool:
    wheel = wheels.get(canonicalize_name(requirement.name))
    return wheel is not None and requirement.specifier.contains(
        parse_wheel_filename(wheel.name)[1], prereleases=True
    )


def _name(wheel: Path) -> str:
    return parse_wheel_filename(wheel.name)[0]


def _pin(wheel: Path) -> str:
    return "{}=={}".format(*parse_wheel_filename(wheel.name))


def _download(folder: Path, python: str, *words: object) -> None:
    tags = [*(f"manylinux_2_{minor}" for minor in range(_GLIBC_MINOR, 4, -1)), "manylinux2014"]
    target = [f"--platform={tag}_{platform.machine()}" for tag in tags]
    target += ["--python-version", python, "--implementation", "cp"]
    _pip("download", "--only-binary", ":all:", "--dest", folder, *target, *words)


def _pip(*words: object) -> None:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *map(str, words)]
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}pip could not get the bundle's wheels, for the reason above.")


def _add_redis(content: Path, prefix: Path) -> None:
    """Adds the server, the libraries that it loads from its own prefix, and their licences."""
    asyncio.run(redis_server.install(prefix, _REDIS, glibc=f"2.{_GLIBC_MINOR}"))
    server = Path("bin", "redis-server")
    loaded = subprocess.check_output(["ldd", prefix / server], text=True, env={})
    libraries = [Path("lib", name) for name in re.findall(r"(\S+) =>", loaded)]
    files = {server, *(library for library in libraries if (prefix / library).exists())}
    for file in files:
        (content / "redis" / file.parent).mkdir(parents=True, exist_ok=True)
        shutil.copy(prefix / file, content / "redis" / file)
    for record in map(rattler.PrefixRecord.from_path, prefix.glob("conda-meta/*.json")):
        if files.intersection(map(Path, record.files)):
            licences = Path(str(record.extracted_package_dir), "info", "licenses")
            shutil.copytree(licences, content / "licences" / record.name.normalized)


def _mib(file: Path) -> float:
    return file.stat().st_size / (1 << 20)


if __name__ == "__main__":
    built = build(Path(sys.argv[1]))
    print(f"Wrote {built} ({_mib(built):.1f} MiB). Install it with: python3 {built.name} FOLDER")
