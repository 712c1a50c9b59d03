"""The entry point of `dlmjax` and of `python -m dlmjax`."""

import sys

from dlmjax.cli.huge_pages import restart_with_huge_pages
from dlmjax.cli.main import main


def run() -> None:
    restart_with_huge_pages()
    sys.exit(main())


if __name__ == "__main__":
    run()
