"""Say whether runs are alive, when they will end, and how they score. It does not disturb them."""

import argparse

from pixelcnn.cli import flags, paths
from pixelcnn.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=paths.Input, metavar="RUN", help="run and sweep directories")
    about = "give each test score less this run's, after as many training images"
    parser.add_argument("--against", type=paths.Input, metavar="RUN", help=about)
    flags.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    import concurrent.futures

    from pixelcnn.lab import published, runs, status

    found, notes = runs.find(arguments.runs, "validation_bpd")
    others = runs.find([arguments.against], "test_bpd")[0] if arguments.against else []
    if len(others) > 1:
        raise UserError(f"--against takes one run, and {arguments.against} holds {len(others)}")
    with concurrent.futures.ThreadPoolExecutor(runs.READERS) as threads:
        rows = [*threads.map(lambda one: status.of(one, *others), found)]
    points = published.points(found)
    if arguments.json:
        flags.print_json({"runs": rows, "published": points, "notes": notes})
        return
    status.table(rows).show()
    published.table(points).show()
    for note in (*filter(None, (row.get("gap_note") for row in rows)), *notes):
        print(note)
