"""Fails if a shipped rule fired in no test. `make test` runs it last.

pytest's workers and lit's server call `record`, and so list the rules that fire in the file that
MESHWRIGHT_RULE_COVERAGE names.
"""

import os
import sys
from pathlib import Path

from meshwright.rewrite.rules import shipped_rule_sets
from meshwright.rewrite.rules.driver import Driver

COVERAGE_VARIABLE = "MESHWRIGHT_RULE_COVERAGE"


def record():
    """Make this process and its forks append each rule to the file when it first fires."""
    if not (path := os.environ.get(COVERAGE_VARIABLE)):
        return
    count, written = Driver._count, set()

    def count_and_record(driver, rule, root):
        if (line := f"{rule.name} {rule.text.place.file}\n") not in written:
            written.add(line)
            with open(path, "a", encoding="utf-8") as file:
                file.write(line)
        count(driver, rule, root)

    Driver._count = count_and_record


def main():
    lines = Path(os.environ[COVERAGE_VARIABLE]).read_text(encoding="utf-8").splitlines()
    fired = {(name, Path(file).resolve()) for name, file in (line.split(" ", 1) for line in lines)}
    rules = [(name, each.path.resolve()) for each in shipped_rule_sets() for name in each.names]
    idle = [rule for rule in rules if rule not in fired]
    for name, path in idle:
        print(f"{path}: error: rule {name} fires in no test", file=sys.stderr)
    print(f"{len(rules) - len(idle)} of {len(rules)} shipped rules fired")
    return bool(idle)


if __name__ == "__main__":
    sys.exit(main())
