"""The magics and the command line. They parse, call the client, and show."""
