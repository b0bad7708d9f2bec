"""Runs model-written code, confined, and tests it from another process.

A worker is three processes. Only the checker ever sees a task, so no answer inherits an expected value.

    trainer (pool) ── job, outcome ── checker (oracle, session) ── calls, plain values ── answer (answer)
        │ starts                         │ start, stop                                      │
    supervisor (worker, rations) ──── forker (forker) ──────────── forks, kills ────────────┘

Each page of the forker is paid for at each fork, so `forker` and what it imports stay small.
"""
