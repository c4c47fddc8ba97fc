"""Times each feature through each interface that offers it.

__main__.py has the command, work.py the inputs and their floors, and checkpoints.py the models.
Each through_*.py is an interface, and worker.py runs one in a process of its own.
"""
