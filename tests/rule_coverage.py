"""Fails if a shipped rule fired in no test. `make test` runs it last.

Every process that has MESHWRIGHT_RULE_COVERAGE set appends the rules that fire to that file.
"""

import os
import sys
from pathlib import Path

from meshwright.rewrite.rules import shipped_rule_sets
from meshwright.rewrite.rules.log import COVERAGE_VARIABLE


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
