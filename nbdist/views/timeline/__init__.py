"""The training timeline: its curves, and what a step's time goes to."""
