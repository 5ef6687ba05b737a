"""Shell completion. At each Tab the shell asks us, and we ask the parser, so it is never stale."""

from argparse import SUPPRESS, Action, ArgumentParser, Namespace

from monarch_slurm.cli.parsing import Commands

_SCRIPTS = {
    "bash": r"""_monarch_slurm() {
  local line=${COMP_LINE:0:COMP_POINT}
  mapfile -t COMPREPLY < <("${1/#\~/$HOME}" completion bash --line="$line" 2>/dev/null)
  if [[ ${line##* } == *=* && $COMP_WORDBREAKS == *=* ]]; then
    COMPREPLY=("${COMPREPLY[@]#*=}")  # to bash, the word begins after the sign
  elif [[ ${COMPREPLY[0]} == *[=.] ]]; then
    compopt -o nospace
  fi
}
complete -o default -F _monarch_slurm monarch-slurm
""",
    "zsh": r"""_monarch_slurm() {
  local line="${words[1,CURRENT-1]} $PREFIX"
  local -a found=(${(f)"$(${~words[1]} completion zsh --line="$line" 2>/dev/null)"})
  if (( $#found )); then
    compadd -S '' -- ${(M)found:#*[=.]}
    compadd -- ${found:#*[=.]}
  else
    compset -P '*='
    _files
  fi
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
compdef _monarch_slurm monarch-slurm
""",
}


def register(commands: Commands) -> None:
    parser = commands.add("completion", completion)
    parser.add_argument("shell", choices=tuple(_SCRIPTS))
    parser.add_argument("--line", help=SUPPRESS)


def completion(arguments: Namespace) -> None:
    """Print the script that completes commands, flags and recipe keys in a shell."""
    from monarch_slurm.cli import _parser

    if arguments.line is None:
        print(_SCRIPTS[arguments.shell], end="")
    else:
        for candidate in candidates(_parser(), arguments.line):
            print(candidate)


def candidates(parser: ArgumentParser, line: str) -> list[str]:
    """For the last word of `line`. With none, the shell offers file names."""
    *before, word = _words(line)[1:] or [""]
    given = 0
    option: Action | None = None  # one that awaits its value
    for earlier in before:
        expected = _positional(parser, given)
        if option:
            option = None
        elif earlier.startswith("-"):
            named = parser._option_string_actions.get(earlier)
            option = named if named and named.nargs != 0 else None
        elif expected and isinstance(expected.choices, dict):
            if earlier not in expected.choices:
                return []
            parser, given = expected.choices[earlier], 0
        else:
            given += 1
    action = option or _positional(parser, given)
    if not option and (word.startswith("-") or not action):
        options = parser._option_string_actions
        offered = [name for name in options if name[1] == "-" and options[name].help != SUPPRESS]
    elif action and (action.dest == "overrides" or "=" in str(action.metavar)):
        offered = _overrides(word)
    else:
        offered = [*map(str, action.choices or ())] if action else []
    return sorted({candidate for candidate in offered if candidate.startswith(word)})


def _words(line: str) -> list[str]:
    """The last is empty after a space."""
    import shlex

    for closing in ("", "'", '"'):
        try:
            words = shlex.split(f"{line}.{closing}")
        except ValueError:
            continue
        return [*words[:-1], words[-1][:-1]]
    return []


def _positional(parser: ArgumentParser, index: int) -> Action | None:
    for place, action in enumerate(a for a in parser._actions if not a.option_strings):
        if place == index or action.nargs in ("*", "+"):
            return action
    return None


def _overrides(word: str) -> list[str]:
    """Sections, then their keys, then a key's values."""
    from monarch_slurm.recipe.keys import KEYS

    name, sign, _ = word.partition("=")
    if sign:
        key = KEYS.get(name)
        values = [*key.choices, *["true", "false"] * (key.kind is bool)] if key else []
        return [f"{name}={value}" for value in values]
    keys = [name + ("." if key.kind is dict else "=") for name, key in KEYS.items()]
    return keys if "." in word else ["".join(key.partition(".")[:2]) for key in keys]
