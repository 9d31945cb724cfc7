"""The command line. It imports a command only to run it, so that `--help` answers at once."""

import argparse
import io
import os
import re
import sys
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module

from rlhf.errors import RunFailed, Stopped, UserError
from rlhf.parallel.signals import command_stops
from rlhf.terminal import printable


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rlhf", description="Reward models and PPO for language models.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, epilog=epilog, allow_abbrev=False)

    train = command(
        "train",
        "Run a recipe.",
        "Any key of the recipe can follow, as in --steps=50 --optimizer.lr=1e-5 --processes=2.",
    )
    train.add_argument("recipe", help="a YAML file, or a name from `rlhf recipes`")
    train.add_argument("--print_config", action="store_true", help="print the whole recipe and stop")
    train.add_argument(
        "--dry_run", action="store_true", help="check, show a row, estimate memory and disk, and stop"
    )
    train.add_argument(
        "--gpu", type=_card_size, metavar="24GB", help="with --dry_run, plan for cards of this size"
    )
    train.add_argument("--from", dest="start_from", metavar="RUN", help="start from another run's checkpoint")
    train.add_argument(
        "--accept_changes", action="store_true", help="resume although your reward's code has changed"
    )

    command("recipes", "List the recipes that ship with the package.")

    reading = "It takes a recipe's --data.columns, --data.encoding, --data.subset and --data.train_split."
    data = command(
        "data",
        "Print each row as it is understood, one JSON line a row.",
        f"{reading} --data.votes reads annotators' votes, and --data.ties=soft keeps ties. With --sft it "
        "takes --data.min_rating, and with --model also --data.max_tokens and --chat.*.",
    )
    data.add_argument("file", help="a file, a folder, or a Hub data set")
    data.add_argument("--sft", action="store_true", help="show the examples that `task: sft` trains on")
    data.add_argument("--model", help="with --sft, show the very tokens that this model is trained on")

    score = command("score", "Score pairs or completions with a reward model, one JSON line a row.", reading)
    score.add_argument("model", help="a reward model, or the run that trained it")
    score.add_argument("file", help="rows with chosen and rejected, or with a completion")
    score.add_argument("--label", help="for a classifier with several labels, the one to score")
    score.add_argument(
        "--precision", choices=["auto", "bf16", "fp16", "fp32"], default="fp32", help="default: fp32"
    )

    generate = command("generate", "Sample from a run's starting and tuned models, side by side.")
    generate.add_argument("run", help="the folder of a finished policy run")
    generate.add_argument("--prompt", action="append", required=True, help="may be given more than once")
    generate.add_argument("--samples", type=_at_least(1), default=3, help="for each prompt (default: 3)")
    generate.add_argument("--max_new_tokens", type=_at_least(1), help="default: the recipe's")
    generate.add_argument("--seed", type=_at_least(0), default=0, help="default: 0")

    evaluate = command(
        "eval",
        "Set a tuned model against the one that it started from, on held-out data.",
        "Keys under rewards, evaluation.judge, generation, chat and data can follow, as in `train`.",
    )
    evaluate.add_argument("run", help="a finished run, or a language model's folder")
    evaluate.add_argument("--data", help="default: the run's held-out rows")
    evaluate.add_argument("--samples", type=_at_least(1), help="for each prompt (default: 8)")
    evaluate.add_argument("--against", metavar="MODEL", help="default: the run's starting model")
    evaluate.add_argument("--passing", type=float, metavar="REWARD", help="for pass@k, the least that passes")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object in place of tables")

    _add_compare_options(
        command(
            "compare",
            "Run variants of a recipe over several seeds, and say which is better.",
            "Any key of the recipe can follow, as in --steps=50 --output=runs/grid.",
        )
    )

    report = command("report", "Write one HTML file on a run, a comparison, or several runs.")
    report.add_argument("runs", nargs="+", metavar="RUN")
    report.add_argument("--output", metavar="FILE", help="default: report.html, in the run's folder or here")

    push = command("push", "Upload a run's model and its card to the Hugging Face Hub.")
    push.add_argument("run", help="the folder of a finished run")
    push.add_argument("repository", help="as in NAME/MODEL")
    push.add_argument("--public", action="store_true", help="default: a private repository")
    return parser


def _add_compare_options(compare: argparse.ArgumentParser) -> None:
    def by_commas(text: str) -> list[str]:
        return [part.strip() for part in text.split(",") if part.strip()]

    add = compare.add_argument
    add("recipe", help="a YAML file, or a name from `rlhf recipes`")
    add("--algorithms", type=by_commas, metavar="A,B")
    add("--seeds", type=_at_least(1), metavar="N", help="for each variant (default: 3)")
    add("--sweep", action="append", default=[], metavar="KEY=A,B", help="may be given more than once")
    add("--jobs", type=_at_least(1), metavar="N", help="runs at a time (default: as many as fit)")
    add(
        "--tune_lr",
        nargs="?",
        const=True,
        type=by_commas,
        metavar="A,B",
        help="first pick each variant's learning rate (default: among a third, once and three times its own)",
    )
    add("--tune_seeds", type=_at_least(1), metavar="N", help="for each of those rates (default: 2)")
    add("--threshold", type=float, metavar="SCORE", help="the training reward or return to time runs to")
    add("--variance_rollouts", type=_at_least(0), metavar="N", help="for gradient variance; 0 leaves it out")
    add("--best_of", type=_at_least(0), metavar="N", help="for the best-of-n baseline (default: 16)")
    add("--dry_run", action="store_true", help="check, show how the variants differ, and stop")


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return number


def _card_size(text: str) -> int:
    """In bytes. A card's GB are GiB."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:Gi?B?)?", text, re.IGNORECASE)
    if not found or float(found[1]) < 1:
        raise argparse.ArgumentTypeError("must be a card's memory, as in 24GB")
    return int(float(found[1]) * 2**30)


def main(words: list[str] | None = None) -> int:
    parser = build_parser()
    known, rest = parser.parse_known_args(words)
    arguments = vars(known)
    name = arguments.pop("command")
    if name in ("train", "data", "score", "eval", "compare"):
        arguments["flags"] = rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")  # Windows would write a redirected file in its code page.
    try:
        with command_stops() if words is None else nullcontext():
            module = import_module(f"rlhf.cli.{name if name in ('data', 'score') else 'commands'}")
            getattr(module, f"run_{name}")(**arguments)
    except (UserError, RunFailed) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except Stopped as stop:
        return 128 + stop.signal
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # As with `| head`. Python would complain again when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:  # As when the disk is full, and a library cannot make its temporary files.
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    return 0
