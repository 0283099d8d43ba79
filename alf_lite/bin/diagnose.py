"""Say why a run does not learn, and what to change."""

import argparse

from alf_lite.analysis.diagnosis import NO_VITALS, findings_in
from alf_lite.analysis.runs import printable
from alf_lite.bin import command

parser = argparse.ArgumentParser("alf-lite diagnose", description=__doc__, allow_abbrev=False)
command.add_runs_argument(parser)


@command.entry_point(parser)
def main(flags: argparse.Namespace) -> None:
    for run in (run for runs in command.groups_of(flags).values() for run in runs):
        for line in [*map(str, findings_in(run))] or ["nothing was found." if run.has_vitals else NO_VITALS]:
            print(printable(f"{run.folder}: {line}"))


if __name__ == "__main__":
    raise SystemExit(main())
