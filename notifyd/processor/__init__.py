"""The processor job. `run.py` claims rows, `sender.py` hands them over, and `ledger.py` commits each step."""
