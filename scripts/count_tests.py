"""Counts the test cases of `./dev test`, and prints "N passed, N failed" last.

    python count_tests.py FOLDER

Each stage leaves NAME.status in the folder, with Bazel's build events in NAME.json or a JUnit
report in NAME.xml. A test program, a build or a stage that fails without a failed case to show for
it counts as one failure.
"""

import json
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def count_report(path: Path) -> Counter[str]:
    try:
        cases = list(ElementTree.parse(path).iter("testcase"))
    except (OSError, ElementTree.ParseError):
        return Counter(failed=1)

    def outcome(case: ElementTree.Element) -> str:
        tags = {child.tag for child in case}
        if tags & {"failure", "error"}:
            return "failed"
        return "skipped" if "skipped" in tags or case.get("status") == "notrun" else "passed"

    return Counter(map(outcome, cases))


def with_verdict(counts: Counter[str], succeeded: bool) -> Counter[str]:
    """A sanitizer, for one, can fail a program after all of its cases have passed."""
    return counts if succeeded else counts | Counter(failed=1)


def count_bazel_events(path: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    for line in path.read_text().splitlines():
        try:
            event = json.loads(line)
        except json.JSONDecodeError:  # Bazel died while writing.
            return with_verdict(counts, succeeded=False)
        if result := event.get("testResult"):
            cases: Counter[str] = Counter()
            for output in result.get("testActionOutput", []):
                if output["name"] == "test.xml":
                    cases += count_report(Path(unquote(urlparse(output["uri"]).path)))
            counts += with_verdict(cases, result.get("status") == "PASSED")
        elif "completed" in event and not event["completed"].get("success"):
            counts["failed"] += 1
    return counts


def count_stage(status: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    if (events := status.with_suffix(".json")).exists():
        counts += count_bazel_events(events)
    if (report := status.with_suffix(".xml")).exists():
        counts += count_report(report)
    return with_verdict(counts, status.read_text().strip() == "0")


def main() -> int:
    total: Counter[str] = Counter()
    for status in sorted(Path(sys.argv[1]).glob("*.status")):
        counts = count_stage(status)
        total += counts
        print(
            f"{status.stem}: " + (" ".join(f"{k}={n}" for k, n in sorted(counts.items())) or "ok")
        )
    total = with_verdict(total, succeeded=total["passed"] > 0)
    print(f"{total['passed']} passed, {total['failed']} failed")
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
