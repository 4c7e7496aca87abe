"""States of formats 1 and 2, which held a history to replay. `convert.convert_state` is the door.

The rest is as much of their planner as it takes to learn what such a state had delivered. Every
constant here is part of those formats, and `tests/test_stored_states.py` holds states that pin it.
"""
