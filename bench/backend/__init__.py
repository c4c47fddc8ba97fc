"""Times tinyfuse inside PyTorch, beside eager mode and Inductor. __main__.py says how to run it.

graphs.py, models.py and attention.py each list a suite's cases. pool.py spreads them over
processes, each of which is worker.py, and table.py prints what those report.
"""
