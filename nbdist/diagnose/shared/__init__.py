"""Judgements that the rules for live runs, logs and the doctor have in common."""
