"""The `data` commands."""

import argparse

from monarch_slurm.cli.parsing import Commands


def register(commands: Commands) -> None:
    """Add this module's commands to the parser."""
    actions = commands.group("data", "Prepare a corpus for training.")
    add = actions.add("prepare", prepare).add_argument
    add("inputs", nargs="+", metavar="INPUT", help="text, JSON or Parquet files, or globs")
    add("--out", required=True, metavar="DIR", help="a new folder, or an unfinished one to resume")
    add(
        "--tokenizer", required=True, metavar="NAME", help="a Hugging Face name or folder, or bytes"
    )
    add("--format", choices=("text", "chat"), default="text", help="what a record holds")
    add("--field", metavar="NAME", help="the key or column to read; by default text, or messages")
    add(
        "--chat-template", metavar="FILE", help="a Jinja file, or a tokenizer whose template to use"
    )
    add("--skip-bad", action="store_true", help="skip and count malformed records")
    add("--workers", type=int, metavar="N", help="processes; by default one for each core")


def prepare(arguments: argparse.Namespace) -> None:
    """Tokenize files into a folder to train on. Run it again to resume."""
    from monarch_slurm.data.prepare import prepare_folder

    manifest = prepare_folder(
        arguments.inputs,
        arguments.out,
        arguments.tokenizer,
        kind=arguments.format,
        field=arguments.field,
        chat_template=arguments.chat_template,
        workers=arguments.workers,
        skip_bad=arguments.skip_bad,
    )
    is_chat = manifest.kind == "chat"
    noun = ("conversation" if is_chat else "document") + ("" if manifest.documents == 1 else "s")
    print(f"{arguments.out} holds {manifest.tokens:,} tokens in {manifest.documents:,} {noun}.")
    if manifest.skipped:
        print(f"Skipped {manifest.skipped}.")
    print(f"Train on it with data.files={arguments.out}" + (" data.format=chat" if is_chat else ""))
