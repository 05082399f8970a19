"""The command line. Exit status: 0 done, 1 some fits failed, 2 bad input, 130 interrupted."""

import argparse
import signal
import sys
from collections.abc import Sequence
from typing import Any

import brainmgf
from brainmgf.errors import InputError, SweepError, is_disk_full
from brainmgf.utils.terminal import wrap_standard_streams

_RESUME_HINT = "Completed fits are stored. Run the same command again to resume."


def main(argv: Sequence[str] | None = None) -> int:
    wrap_standard_streams()
    arguments = vars(_build_parser().parse_args(argv))
    command = arguments.pop("command")
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, _handle_interrupt)
    resume_hint = f" {_RESUME_HINT}" if command == "sweep" else ""
    try:
        if "overrides" in arguments:
            arguments["overrides"] = _parse_overrides(arguments["overrides"])
        return _run_command(command, arguments)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except SweepError as error:
        print(f"error: {error}{resume_hint}", file=sys.stderr)
        return 1
    except OSError as error:
        fix = (
            "The disk is full: free some space."
            if is_disk_full(error)
            else "Check the path and its permissions."
        )
        print(f"error: {error}. {fix}{resume_hint}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"\nInterrupted.{resume_hint}", file=sys.stderr)
        return 130


def _run_command(command: str, arguments: dict[str, Any]) -> int:
    result = getattr(brainmgf, "run" if command == "sweep" else command)(**arguments)
    if command == "predict" and arguments["out"]:
        print(f"Wrote {arguments['out']}: {len(result)} recordings.")
    elif command == "predict":
        print(result.to_string(index=False))
    elif command in ("init", "prepare"):
        print(f"Wrote {result}.")
    elif command == "check":
        print(result, end="\n\n", flush=True)
        print(result.duration)
    elif command != "ui":
        print(result)
    return 1 if command == "sweep" and result.failures else 0


def _handle_interrupt(signal_number: int, frame: object) -> None:
    """Raise `KeyboardInterrupt` once, so that a second signal cannot abort saving and cleanup."""
    for ignored_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ignored_signal, signal.SIG_IGN)
    raise KeyboardInterrupt


def _parse_overrides(pairs: list[str]) -> dict[str, Any]:
    from brainmgf.config.loader import parse_yaml

    if invalid_pairs := [pair for pair in pairs if "=" not in pair]:
        raise InputError(
            *(
                f"--set {pair}: write KEY=VALUE, such as settings.epochs=20."
                for pair in invalid_pairs
            )
        )
    return {
        key.strip(): parse_yaml(value, f"--set {key}")
        for key, _, value in (p.partition("=") for p in pairs)
    }


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="brainmgf", description=brainmgf.__doc__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(
        name: str, summary: str, positional: str | None = None
    ) -> argparse.ArgumentParser:
        subparser = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if positional == "directory":
            subparser.add_argument("folder", metavar="DIR", help="a results directory")
        elif positional == "study":
            subparser.add_argument("study", metavar="STUDY", help="the study's YAML file")
            subparser.add_argument(
                "--cohort", metavar="PATH", help="use this table or directory as data.cohort"
            )
            subparser.add_argument(
                "--set",
                dest="overrides",
                action="append",
                default=[],
                metavar="KEY=VALUE",
                help="override the study file, as in settings.epochs=20; may be repeated",
            )
        return subparser

    init = add_command("init", "write a commented study file")
    init.add_argument(
        "path", nargs="?", default="study.yaml", metavar="STUDY", help="default: study.yaml"
    )
    init.add_argument(
        "--cohort", metavar="PATH", help="a table or directory; default: simulated data"
    )
    init.add_argument(
        "--files",
        metavar="DIR",
        help="the directory of files for a table without paths; default: the table's directory",
    )

    check = add_command(
        "check", "read all data and show the cohort, splits, fits and time needed", "study"
    )
    check.add_argument("--write-cohort", metavar="FILE", help="save the cohort as a CSV table")

    sweep = add_command("sweep", "train the fits that are missing, then summarise", "study")
    sweep.add_argument("--out", metavar="DIR", help="the results directory; default: results/NAME")
    sweep.add_argument("--address", help="use a running Ray cluster: HOST:PORT, or auto")
    sweep.add_argument(
        "--workers", type=int, metavar="N", help="processes to train in; default: one per core"
    )
    sweep.add_argument(
        "--device",
        default="auto",
        metavar="auto|cpu|cuda",
        help="where networks train; default: auto, which uses any available GPUs",
    )
    sweep.add_argument(
        "--smoke", action="store_true", help="train every variant for one epoch; store nothing"
    )
    sweep.add_argument(
        "--refit",
        action="append",
        default=[],
        metavar="VARIANT",
        help="train this variant again, although its fits are stored; may be repeated",
    )

    prepare = add_command(
        "prepare", "write the study with its graphs as a small directory", "study"
    )
    prepare.add_argument("--out", metavar="DIR", required=True, help="a new directory")

    add_command("summarise", "write the tables and report again", "directory")

    ui = add_command("ui", "open the MLflow UI on a study", "directory")
    ui.add_argument("--port", type=int, help="default: a free port")

    predict = add_command("predict", "score new recordings", "directory")
    evaluate = add_command("evaluate", "test a variant on a labelled external cohort", "directory")
    export = add_command(
        "export", "write a variant as an MLflow model, to send to others", "directory"
    )
    for subparser in (predict, evaluate, export):
        subparser.add_argument("--variant", required=True, help="the variant whose models to use")
        subparser.add_argument(
            "--task", help="the task whose models to use, if the study has several"
        )
        subparser.add_argument(
            "--trust-code",
            action="store_true",
            help="run model code that is stored in the directory, although you did not train it",
        )
    for subparser, columns in ((predict, "participant"), (evaluate, "participant, label")):
        subparser.add_argument(
            "cohort", metavar="COHORT", help=f"a table with {columns} and a file per modality"
        )
        subparser.add_argument(
            "--extrapolate",
            action="store_true",
            help="score recordings far outside the training data, which are otherwise rejected",
        )
    predict.add_argument("--out", metavar="FILE", help="a new CSV file; default: print")
    evaluate.add_argument("--out", metavar="DIR", help="a new directory; default: print")
    export.add_argument("--out", metavar="DIR", required=True, help="a new directory")
    export.add_argument(
        "--allow-recordings",
        action="store_true",
        help="export a model although participants' recordings could be recovered from it",
    )
    return parser
