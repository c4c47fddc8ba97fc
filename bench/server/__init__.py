"""Times and soaks an OpenAI-compatible server. suite.py has the command for `tinyfuse serve`."""
