"""Build a whole CUDA program and run it on the simulator. Words after -- are its arguments."""

import argparse
from pathlib import Path

from opkit.backends.cuda import cards
from opkit.cli.numbers import seconds


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE", help="a .cu or .cpp file")
    describe_options(parser)


def describe_options(parser: argparse.ArgumentParser) -> None:
    """Those that `%%cuda` has too."""
    add = parser.add_argument
    add("-I", type=Path, action="append", default=[], metavar="DIR", help="look for headers here")
    add("-D", action="append", default=[], metavar="NAME=VALUE", help="define a macro")
    add("--keep-going", action="store_true", help="report each distinct fault once, and go on")
    add("--profile", action="store_true", help="count what each kernel's first launch does")
    add("--std", choices=("c++14", "c++17", "c++20"), default="c++17", help="c++17 by default")
    add(
        "--card",
        choices=[card.name for card in cards.CARDS],
        help=f"the GPU that the simulator stands for; {cards.DEFAULT_CARD.name} by default",
    )
    add(
        "--timeout",
        type=seconds,
        default=10.0,
        metavar="SECONDS",
        help="the processor time that one block may take; 10 by default",
    )


def run(options: argparse.Namespace, relay: bool = False) -> int:
    from opkit.backends.cuda.programs.build import Options
    from opkit.backends.cuda.programs.context import Settings
    from opkit.backends.cuda.programs.runner import run_program

    named = (card for card in cards.CARDS if card.name == options.card)
    how = Options(next(named, cards.get_simulated_card()), options.I, options.D, options.std)
    settings = Settings(options.timeout, options.keep_going, relay, options.profile)
    return run_program(options.files, how, options.passed_on, settings)
