"""Each stack's planned tests and their verdicts, as `tests/frozen/` has them.

Run it in the stack: `python -m tests.frozen REPORT` compares the verdicts of a report folder, and
with `--write` it stores them and today's plan.
"""

import argparse
import hashlib
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).parent
_STACK = Path(sys.prefix).parent
FILE = HERE / "frozen" / f"{_STACK.name if _STACK.parent.name == 'stacks' else 'default'}.txt"
NOT_RUN = "not run"


def stored():
    """The verdict of each test of the default run, and a digest of each function's slow tests."""
    verdicts, slow = {}, {}
    for line in FILE.read_text().splitlines():
        name, _, value = line.partition(" ")
        (verdicts if "[" in name else slow)[name] = value
    return verdicts, slow


def planned(*selection):
    command = [sys.executable, "-P", "-m", "vllm_spyre_tests", "check", "--collect-only"]
    listing = subprocess.check_output([*command, *selection], text=True, cwd=HERE)
    return [line.partition("::")[2] for line in listing.splitlines() if "::" in line]


def digests(names):
    by_function = defaultdict(list)
    for name in sorted(names):
        by_function[name.partition("[")[0]].append(name)
    return {
        function: f"{len(own)} slow {hashlib.sha256(' '.join(own).encode()).hexdigest()[:8]}"
        for function, own in by_function.items()
    }


def verdicts_in(folder):
    cases = json.loads((folder / "report.json").read_text())["cases"]
    return {
        case["id"].partition("::")[2]: "inconclusive" if case["inconclusive"] else case["outcome"]
        for case in cases
    }


def write(default, slow, verdicts):
    lines = [f"{name} {verdicts.get(name, NOT_RUN)}\n" for name in sorted(default)]
    FILE.write_text("".join([*lines, *(f"{k} {v}\n" for k, v in digests(slow).items())]))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.frozen", description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    before, now = stored()[0], verdicts_in(options.report)
    if options.write:
        write(planned(), planned("-m", "slow"), before | now)
        return 0
    shared = sorted(before.keys() & now.keys())
    changed = [name for name in shared if before[name] != now[name]]
    for name in changed:
        print(f"{name}: {before[name]} -> {now[name]}")
    print(f"{len(changed)} of {len(shared)} verdicts changed; the stack has {len(before)}")
    return int(bool(changed) or not shared)


if __name__ == "__main__":
    sys.exit(main())
