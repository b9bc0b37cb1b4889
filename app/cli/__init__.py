"""The `outrider` command, with one file for each subcommand. Read `main.py` first."""
