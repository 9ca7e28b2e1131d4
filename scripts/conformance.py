"""Run Transformers' own common model tests on our classes. They come from its source distribution, at run time."""

import os
import re
import subprocess
import sys
import tarfile
import tempfile
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parent.parent
SKIPS_PAGE = ROOT / "docs" / "conformance.md"
TAKEN = ("test_modeling_common.py", "test_configuration_common.py")
# What those two import from files that the source distribution leaves out.
STAND_INS = {
    "exporters/test_export.py": "class ExportTesterMixin: ...",
    "generation/test_utils.py": "class GenerationTesterMixin: ...",
    "utils/test_configuration_utils.py": "config_common_kwargs = {}",
}


def fetch_upstream_tests(folder: Path) -> None:
    """Make them the package `upstream` in `folder`."""
    release = version("transformers")
    download = ["download", "--quiet", "--no-deps", "--no-binary", "transformers", "--dest", str(folder)]
    subprocess.run([sys.executable, "-m", "pip", *download, f"transformers=={release}"], check=True)
    files = {name: text.encode() for name, text in STAND_INS.items()}
    with tarfile.open(folder / f"transformers-{release}.tar.gz") as archive:
        for name in TAKEN:
            member = archive.extractfile(f"transformers-{release}/tests/{name}")
            assert member is not None
            files[name] = member.read()
    for name, content in files.items():
        file = folder / "upstream" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        (file.parent / "__init__.py").touch()
        file.write_bytes(content)


def unlisted_skips(report: Path) -> dict[str, str]:
    """The skipped tests that the docs give no reason for, each with its own."""
    listed = re.findall(r"`(test_[\w*]+)`", SKIPS_PAGE.read_text(encoding="utf-8"))
    cases = ElementTree.parse(report).iter("testcase")
    skips = {case.attrib["name"]: skip.attrib["message"] for case in cases for skip in case.iter("skipped")}
    return {name: reason for name, reason in skips.items() if not any(fnmatchcase(name, each) for each in listed)}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        fetch_upstream_tests(Path(folder))
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        # The tests need no Hub, and those that it marks slow are quick at these sizes.
        environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "RUN_SLOW": "1"}
        report = Path(folder, "report.xml")
        pytest = ["-m", "pytest", "tests/conformance/common_tests.py", "-q", "-rf", f"--junitxml={report}"]
        # They have markers of their own, and call deprecated names on purpose.
        pytest += ["-o", "addopts=--import-mode=importlib", "-o", "filterwarnings=", "--disable-warnings"]
        done = subprocess.run([sys.executable, *pytest, *sys.argv[1:]], cwd=ROOT, env=environment, check=False)
        unlisted = unlisted_skips(report) if report.exists() else {}
    for name, reason in unlisted.items():
        print(f"{name} was skipped, and {SKIPS_PAGE.name} does not list it: {reason}")
    sys.exit(done.returncode or bool(unlisted))


if __name__ == "__main__":
    main()
