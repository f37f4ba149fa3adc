import sys

from tfedge.cli.main import run_entry_point

if __name__ == "__main__":
    sys.exit(run_entry_point())
