"""Breaks a deployment again and again while it is in use, and checks that nothing is lost or doubled.

    make drill                                   every part in turn
    make drill ARGS="agent"                      one kind of work, with each of its faults once
    make drill ARGS="reports,questions --count 30 --seed 2"
    make drill ARGS="terminal --faults 'terminal:*' '*-postgres'"

Each part has a deployment of its own, as plain processes with separate data folders: Postgres, Redis, the web
server, the scheduler, and the workers that its work needs. What dies is restarted within a second. It needs
redis-server. The disks that it fills are small ones in memory, which only its own processes see.

A part injects one fault at a time, in the middle of its work, and times each until all the work has got
further. Then it compares what is stored with the records that its users, clients, agents and trainers kept.
`works/` has the kinds of work, each with its own faults and audit, and `faults.py` the faults that all share.

Two parts are of another kind. `recovery` times four faults until a new trainer of the demo has finished a
step. In `load`, a viewer follows a run for 30 to 90 s and opens another, a reviewer answers every 3 s, and
each client logs eight 6 KB episodes a second.
"""
