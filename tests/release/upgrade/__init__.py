"""Upgrades a site that release 0.1.0 has really been used on: `make test-upgrade`.

The old release trains, imports, logs and reviews, and is stopped with work under way. Today's is killed in
its backup and in every migration, and then has to show the same data, finish the work, and run the old
manual. The public transcripts are imported too, if they are there. Last, a larger upgrade is timed.
"""
