"""The worker's side.

In the main process, `arrival` reads a message, `schedule` keeps it until it is due, and `request`
covers the endings that a child cannot. Where the body runs, `handlers` drives a `delivery`.
"""
