"""The parts of the `trackway` command. Each imports what is slow only once it runs."""
