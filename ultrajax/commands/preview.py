"""Print training rows as the trainer gets them, with the learned tokens marked."""

import argparse
import json
import sys

from ultrajax.commands.arguments import add_config_arguments, complete_config_from

_FIRST_ROWS = 4
_MARKS = "⟦", "⟧"
_GREEN = "\x1b[32m", "\x1b[0m"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rows", type=_count, metavar="N", help="how many (default: 4, or all of a --step)"
    )
    parser.add_argument(
        "--step", type=_count, metavar="N", help="the rows of this step, as the log counts it"
    )
    parser.add_argument(
        "--json", action="store_true", help="a line for each: ids, learned, text and learned_text"
    )
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> None:
    config = complete_config_from(args)

    from ultrajax.data.preview import runs
    from ultrajax.inference.text import Detokenizer, printable
    from ultrajax.training.preview import training_rows

    count = args.rows or (None if args.step else _FIRST_ROWS)
    tokenizer, rows = training_rows(config, args.step, count)
    spell = tokenizer.spell
    before, after = _MARKS
    if sys.stdout.isatty():
        before, after = _GREEN[0] + before, after + _GREEN[1]
    for number, row in enumerate(rows, start=1):
        if args.json:
            texts = {"text": spell(row.ids), "learned_text": spell(row.ids[row.learned])}
            print(json.dumps({"ids": row.ids.tolist(), "learned": row.learned.tolist(), **texts}))
            continue
        print(f"--- row {number}: {len(row.ids)} tokens, {row.learned.sum()} ⟦learned⟧ ---")
        detokenizer = Detokenizer(spell)
        for ids, learned in runs(row):
            text = printable(detokenizer.feed(ids))
            print(before + text + after if learned else text, end="")
        print(detokenizer.flush())


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return int(text)
