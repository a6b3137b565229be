"""The daemon's real processes on a virtual clock, under random faults, against a backtest.

    histories.py   what a seed stands for: a config, and a list of writes and faults
    world.py       plays a history, and records what happened
    oracle/        judges that record
    runner.py      plays many, and shrinks those that fail; regressions.py keeps some of those
    daemon.py      all that the simulation knows of the daemon's source
    outside.py     the log's writer, the MQTT broker and the webhooks' receiver
    machine.py     virtual time, and processes that can be paused or killed between two writes
    caches.py      spares each history the parsing that an earlier one has done

Run `python -m tests.simulation --help`.
"""
