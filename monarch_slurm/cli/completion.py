"""The `completion` command. argcomplete answers each Tab from the parser, so it is never stale."""

from argparse import Action, ArgumentParser, Namespace

from monarch_slurm.cli.parsing import Commands

# argcomplete registers itself with zsh's completion system, which a plain ~/.zshrc does not load.
_LOAD_ZSH_COMPLETION = "(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }"


def register(commands: Commands) -> None:
    """Add this module's commands to the parser."""
    commands.add("completion", completion).add_argument("shell", choices=("bash", "zsh"))


def completion(arguments: Namespace) -> None:
    """Print the script that completes commands, flags and recipe keys in a shell."""
    from argcomplete.shell_integration import shellcode

    if arguments.shell == "zsh":
        print(_LOAD_ZSH_COMPLETION)
    print(shellcode(["monarch-slurm"], shell=arguments.shell))


def answer_tab(parser: ArgumentParser) -> None:
    """Give the shell the completions that it has asked for through the environment, and exit."""
    from argcomplete.completers import BaseCompleter, FilesCompleter
    from argcomplete.finders import CompletionFinder

    class Completer(BaseCompleter):
        def __call__(self, *, prefix: str, action: Action, **_: object) -> list[str]:
            is_override = action.dest == "overrides"
            return _complete_override(prefix) if is_override else FilesCompleter()(prefix)

    class Finder(CompletionFinder):
        def collect_completions(
            self, parsers: list[ArgumentParser], arguments: Namespace, prefix: str
        ) -> list[str]:
            found = super().collect_completions(parsers, arguments, prefix)
            # argparse expects no more overrides after a flag, but `main` accepts them.
            if not found and parsers[-1].get_default("overrides") is not None:
                return [word for word in _complete_override(prefix) if word.startswith(prefix)]
            return found

    Finder()(parser, always_complete_options=False, default_completer=Completer())


def _complete_override(prefix: str) -> list[str]:
    """Offer the recipe's sections, then their keys, and then a key's values."""
    from argcomplete.completers import FilesCompleter

    from monarch_slurm.recipe.keys import KEYS

    name, equals, value = prefix.partition("=")
    if equals:
        key = KEYS.get(name)
        choices = key and (("true", "false") if key.kind is bool else key.choices)
        return [f"{name}={choice}" for choice in choices or FilesCompleter()(value)]
    matches = [name for name in KEYS if name.startswith(prefix)]
    sections = {name.partition(".")[0] for name in matches}
    if len(sections) > 1:
        return sorted(f"{section}." for section in sections)
    # A mapping takes entries after a dot. Offering both forms keeps the shell from adding a space.
    mappings = [f"{name}." for name in matches if KEYS[name].kind is dict]
    return [f"{name}=" for name in matches] + mappings
