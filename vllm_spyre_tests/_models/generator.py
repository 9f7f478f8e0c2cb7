"""This is the child process that generates the models which need torch or transformers.

The pytest process must import neither. The first argument names a module of this package, whose
function `generate` is called with each further argument. The last line of output is a JSON object
that maps each argument that failed to its error.
"""

import importlib
import json
import sys


def main(module: str, *arguments: str) -> None:
    generate = importlib.import_module(f"{__package__}.{module}").generate
    errors = {}
    for argument in arguments:
        try:
            generate(argument)
        except Exception as error:
            errors[argument] = " ".join(f"{type(error).__name__}: {error}".split())[:400]
    print(json.dumps(errors))


if __name__ == "__main__":
    main(*sys.argv[1:])
