"""`save_on_failure`: when a job fails, the workers that are left save its last whole update.

`records.py` keeps that update at hand, `guard.py` notices the failure, and `election.py` chooses who writes.
"""
