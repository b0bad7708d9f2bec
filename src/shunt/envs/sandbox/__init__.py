"""Runs model-written code, confined, and tests it from another process.

A worker is three processes. Only the checker ever sees a task, so no answer inherits an expected value.

    trainer (pool) ── job, outcome ── checker (oracle, session) ────── messages ─────── answer (answer)
        │ starts                         │ start, stop                                      │
    supervisor (worker, rations) ──── forker (forker) ──────────── forks, kills ────────────┘

The checker reads a task's tests (plan) and runs them (runner). Both ends of the link (link) keep what has crossed it
(heap): copies of data (values, snapshots), stand-ins for the rest (standins), and globals and patches (surroundings).

Each page of the forker is rewarded for at each fork, so `forker` and what it imports stay small.
"""
