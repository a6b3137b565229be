"""Rules, the governor and the model's part in them, as policy that is handed the time.

`engine.Engine` is the way in. It does no I/O, so the daemon and a backtest drive the same code. A
write updates the `_key_cache`, and each `instance` of a `rule` that reads the key evaluates its
`expression`; `_by` picks the instance by a value, and a `schedule` evaluates one by the time. One
that fires hands a `notice` to the `_notifier`, which has the `_judge` ask the model if the rule is
unsure, and the `_limiter` ask the `governor`. What comes of it goes in the `_decision_log`, and
what must outlive the process is put in `saved_state`.
"""
