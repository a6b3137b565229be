"""The keys that the daemon's processes share. Rules and your programs may read these:

- `shoal.alert` holds the latest of Shoal's own troubles, with its `topic`, `message`, `process` and
  `time`. The message is cut at 1.5 KiB. Its history keeps the last 256, or fewer on a small board.
- `shoal.daemon` exists only while the daemon runs. It has `pid`, `started`, `status`, `dry_run`,
  and `state`, which is `starting`, `running` or `stopping`.
- `shoal.process.NAME` has `since`, `pid`, `restarts`, `phase` and `error`. The phase is `starting`,
  `running`, `hung`, `backoff` or `stopping`, and the error says why the process last ended.

For `shoal.decisions` and `shoal.heartbeat`, see `shoal help decision` and `shoal help heartbeat`.
"""

DAEMON = "shoal.daemon"  # ephemeral: present exactly while a daemon runs
PATHS = "shoal.daemon.paths"
RELOAD = "shoal.daemon.reload"  # a request, known by its version
RELOADED = "shoal.daemon.reloaded"
PROCESS = "shoal.process."  # followed by the child's name
CRASH = "shoal.crash."  # followed by the child's name: the pid and output of its last failure
URL = "shoal.observer.url"  # ephemeral: present while the listener is
ALERT = "shoal.alert"
SWARM_METRICS = "shoal.swarm.metrics"
