"""Run rankwarden from a checkout: `python cli.py run train.py`."""

from supervisor.commands import main

if __name__ == "__main__":
    main()
