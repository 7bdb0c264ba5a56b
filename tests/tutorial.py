"""The files and commands of docs/tutorial.md. As a script, it writes the files here and prints the commands."""

import re
from pathlib import Path

PAGE = (Path(__file__).parent.parent / "docs" / "tutorial.md").read_text(encoding="utf-8")
FILES = dict(re.findall(r"(?s)Save this as `([^`]+)`:\n\n```\w+\n(.*?)```", PAGE))
COMMANDS = "".join(re.findall(r"(?s)```sh\n(.*?)```", PAGE)).replace("\\\n", "").splitlines()


def write_files():
    for name, text in FILES.items():
        Path(name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    write_files()
    print("\n".join(COMMANDS))
