"""The supervisor starts, watches and restarts the daemon's processes.

- A process that exits or crashes is restarted after 0.1 s. The wait doubles up to 30 s, and the
  supervisor never gives up. A run of 30 s resets the wait.
- One that is killed with SIGKILL is restarted after 0.1 s. But if the kernel has meanwhile killed
  for lack of memory, the wait doubles as for a crash.
- One of Shoal's own that shows no life for 15 s, or is not ready in 60 s, is killed and restarted,
  and the log shows where it was stuck. For your programs, see `shoal help process`.
- When a process ends, all that it started is killed, even what has detached itself.
- SIGTERM or Ctrl-C stops the captures and your programs, then the rules, then the executor, and
  then the observer. The executor first finishes its running tasks, for as long as `[executor]
  drain` allows. Each has 10 s more before it is killed. A second Ctrl-C kills them all at once.
- If the supervisor is killed, every descendant dies with it. The next start needs no clean-up, and
  logs whether the board was resumed or is new.
- If the board is full, whatever cannot write says so, and waits or is restarted. Once there is
  room, a file is read on from where it stopped.
- If the board is unlinked, the daemon reports that and goes on. Other programs cannot attach until
  it is restarted.
- A daemon refuses to start if another has its name or its state directory, or if its board belongs
  to another user.

The log goes to stderr. Except on a terminal, each line is a JSON object with `timestamp`, `level`,
`message`, `task_id`, and `agent_id`, which names the process or worker. A `log` action adds `rule`,
and a crash adds `exception`. A message is cut at 16,384 characters, and secrets are hidden. Under
systemd, a line's level is also its priority.
"""
