"""The commands. A file is one `Command`, with its docstring as the help, or holds several small ones in `COMMANDS`."""
